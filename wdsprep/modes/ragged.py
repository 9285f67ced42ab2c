"""`ragged`: one document a row, at its own length."""

from train_io.format.manifest import Field
from wdsprep.modes.mode import Mode, token_members, with_width
from wdsprep.records import Columns, Records


class Unpadded(Mode):
    def stored_fields(self, per_token: list[Field]) -> list[Field]:
        return with_width(per_token, None)

    def to_rows(self, records: Records, skip: int, count: int) -> Columns:
        return token_members(records) | {"source": records.source}

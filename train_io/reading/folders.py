"""Where a split's shards lie, which for another tool's tars need not be the dataset's own folder."""

from collections.abc import Iterable

from train_io.errors import DatasetError
from train_io.format.manifest import Manifest, Shard
from train_io.store.files import Store
from train_io.store.pointers import follow


class ShardFolder:
    """`dataset` holds the manifest and the indexes, and `tars` the shards. `advice` is for when one cannot be read."""

    def __init__(self, dataset: Store, manifest: Manifest, split: str, listed_with: Iterable[str] = ()) -> None:
        self.dataset = dataset
        self.tars = follow(manifest.tars(split).folder, dataset, listed_with)
        self.advice = ""
        if manifest.foreign:
            self.advice = (
                f"{dataset} is an index of the tars in {self.tars}. If they have moved or changed, put them back, or "
                f"run `wdsprep index` on them with `-o {dataset} --split {split} --overwrite`."
            )
        if dataset.options and not (self.tars.options or self.tars.local):
            self.advice += (
                f" storage_options go only to the stores that you name, so not to {self.tars}: "
                "set its keys and endpoint in the environment."
            )

    def add_advice(self, error: DatasetError) -> None:
        if self.advice:
            error.args = DatasetError(f"{str(error).rstrip('.')}. {self.advice}").args

    def require_reachable(self, shard: Shard) -> None:
        """Once the store has answered here, workers that start later wait out its outages too."""
        try:
            self.tars.read(shard.url, None, 1)
        except DatasetError as error:
            self.add_advice(error)
            raise

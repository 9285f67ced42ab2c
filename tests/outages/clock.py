"""Outages last seconds in the suite, and the product's waits shrink to match. `make test-outages` shrinks nothing."""

import os

IS_FULL_LENGTH = "WDSPREP_OUTAGE_SECONDS" in os.environ
OUTAGE_SECONDS = float(os.environ.get("WDSPREP_OUTAGE_SECONDS", 2))


def shorten(set_attribute):
    from train_io.store import client, filesystems

    set_attribute(client, "BRIEF_SECONDS", 0.2)
    set_attribute(client, "FIRST_PAUSE_SECONDS", 0.05)
    set_attribute(client, "FIRST_WARNING_SECONDS", 0.1)
    set_attribute(client, "LONGEST_PAUSE_SECONDS", 0.5)
    set_attribute(filesystems, "RENEWAL_SECONDS", 1.0)


def shorten_leases(set_attribute):
    from wdsprep.storage import lease

    set_attribute(lease, "BEAT_SECONDS", 0.2)
    set_attribute(lease, "EXPIRY_SECONDS", 1.0)

"""The runs that saved states/v3.json, whose data has changed. Never change that file.

Each took 7 steps in each of the first three phases. The file holds its state, and one rank's next batches of 2 rows:
on the third phase's data, and on the fourth's.
"""

from tests.stored.make_states import FOLDER
from tests.support.shards import write_counting
from train_io import Mix

FILE = FOLDER / "v3.json"
RUNS = {  # The rank, the number of ranks, and other settings.
    "narrow": (1, 40, {"shuffle_buffer": 500}),
    "wide": (17, 150, {"shuffle_buffer": 1000}),
    "unshuffled": (1, 100, {"shuffle": False}),
}


def phases_in(folder):
    large = write_counting(folder / "large", [2000, 3000, 1000], group=500)
    small = write_counting(folder / "small", [700], first=50_000, group=100)
    later = write_counting(folder / "later", [1500, 500], first=60_000, group=500)
    return [large, [small, large], Mix({large: 1, later: 3}, 5000), [large, small, later]]

"""Random settings of a job, for Hypothesis."""

from hypothesis import settings
from hypothesis import strategies as st


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@st.composite
def layouts(draw, global_batch):
    """(batch_size, world_size, micro_batches)"""
    world = draw(st.sampled_from([size for size in range(1, 7) if global_batch % size == 0]))
    micro = draw(st.sampled_from([size for size in range(1, 4) if global_batch // world % size == 0]))
    return global_batch // world // micro, world, micro


global_batches = st.sampled_from([1, 2, 5, 6, 12, 18])
orders = st.fixed_dictionaries(
    {"shuffle": st.sampled_from([True, True, False]), "seed": st.integers(0, 3)},
    optional={"shuffle_buffer": st.integers(1, 90)},
)

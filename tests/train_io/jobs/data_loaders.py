"""A Loader inside torch's DataLoader and torchdata's StatefulDataLoader, and what accelerate makes of that."""

import pytest
from torch.utils.data import DataLoader

from tests.train_io.helpers import real_ids
from train_io import Loader


def resumed_at_every_step(url, wrapper_class):
    """For each batch of two epochs, what a new job gets if it is resumed just before that batch."""

    def new_job():
        loader = Loader(url, 4)
        wrapper = wrapper_class(loader, batch_size=None)
        return loader, wrapper, loader if wrapper_class is DataLoader else wrapper

    _, wrapper, stateful = new_job()
    states = [stateful.state_dict()] + [stateful.state_dict() for _ in range(2) for _ in wrapper]
    remainders = []
    for state in states[:-1]:
        loader, wrapper, stateful = new_job()
        stateful.load_state_dict(state)
        remainders.append([])
        while loader.epoch < 2:
            remainders[-1] += map(real_ids, wrapper)
    return remainders


def refusal(url, dispatch_batches):
    from accelerate.data_loader import prepare_data_loader

    wrapper = DataLoader(Loader(url, 4), batch_size=None)
    with pytest.raises(ValueError) as caught:
        next(iter(prepare_data_loader(wrapper, put_on_device=True, dispatch_batches=dispatch_batches)))
    return str(caught.value)


def run_all(url):
    from torchdata.stateful_dataloader import StatefulDataLoader

    runs = {each.__name__: resumed_at_every_step(url, each) for each in (DataLoader, StatefulDataLoader)}
    return runs | {"prepared": [refusal(url, dispatch_batches) for dispatch_batches in (True, False)]}

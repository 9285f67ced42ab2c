"""One task on several cores: when workers stand idle, a task that is still running forks processes to share its items.

The results are the same with any number of forks, so when and how many start is only a matter of speed.
"""

import ctypes
import faulthandler
import gc
import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, TypeVar

from wdsprep.execution.engine import sendable

Item = TypeVar("Item")
State = TypeVar("State")
Output = TypeVar("Output")

SECONDS_ALONE = 0.2  # A shorter task would not earn back its forks. They also inherit what it has cached by then.
AHEAD_BYTES = 64 << 20  # Of answers that wait for the task, so that the forks go on while it spills.
_SIZE_BYTES = 8
_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG.

# Memory that the driver shares with the workers that it forks. Those of Ray, or spawned ones, get no offers.
_offer = (ctypes.c_int64 * 2).from_buffer(mmap.mmap(-1, 16))


def offer_cores(count: int) -> None:
    """In the driver: each running task may now use so many."""
    _offer[:] = [os.getpid(), count]


def cores_on_offer() -> int:
    driver, count = _offer
    return count if driver == os.getppid() else 1


@dataclass(frozen=True)
class Steps(Generic[Item, State, Output]):
    """What is done with each item. Only `in_turn` sees the items in order, so the others should do most of the work."""

    ahead: Callable[[Item], Item]  # Relieves `in_turn`. It is left out while the task works alone.
    in_turn: Callable[[Item, State], Iterator[Any]]  # It may change the state, which passes on to the next item.
    finish: Callable[[Any], Output]  # For each value that `in_turn` yields.
    may_fork: Callable[[], bool] = lambda: True  # The steps may change the answer, by starting threads or a GPU.

    def alone(self, items: Iterable[Item], state: State) -> Generator[Output, None, None]:
        for item in items:
            yield from map(self.finish, self.in_turn(item, state))

    def shared(self, items: Iterator[Item], state: State) -> Generator[Output, None, None]:
        """The same outputs and errors as `alone`, in the same order. States and outputs must pickle."""
        taken = deque(islice(items, 1))  # From `items`, and not yet begun.
        started, seconds_alone = time.monotonic(), SECONDS_ALONE
        while taken:
            cores = cores_on_offer() if time.monotonic() - started >= seconds_alone else 1
            taken.extend(islice(items, max(cores - len(taken), 0)))
            if (size := min(cores, len(taken))) > 1 and self.may_fork():
                state = yield from self._in_a_team(size, taken, items, state)
                started, seconds_alone = time.monotonic(), 2 * seconds_alone  # In case no team ever gets far.
            if taken:
                yield from self.alone([taken.popleft()], state)
            if not taken:
                taken.extend(islice(items, 1))

    def _in_a_team(
        self, size: int, taken: deque[Item], items: Iterator[Item], state: State
    ) -> Generator[Output, None, State]:
        """Returns the state after the items that the team took."""
        try:
            team = _Team(self, state, size)
        except OSError:  # There is no room for more processes or open files.
            return state
        with closing(team):
            for outputs, error, new_state in team.answers(taken, items):
                yield from outputs
                if error:
                    raise error
                state = new_state
        return state


_Answer = tuple[list[Any], BaseException | None, Any]  # An item's outputs, the error after them, and the new state.


class _Team:
    """Forks that take items in rotation, and pass the state round in a ring."""

    def __init__(self, steps: Steps[Any, Any, Any], state: Any, size: int) -> None:
        context = multiprocessing.get_context("fork")
        self._forks: list[_Fork] = []
        self._dealer: threading.Thread | None = None
        self._answers: queue.SimpleQueue[bytearray | BaseException | None] = queue.SimpleQueue()
        self._room, self._waiting_bytes, self._is_closed = threading.Condition(), 0, False
        self._ring = [context.Pipe(duplex=False) for _ in range(size)]
        self._ring[0][1].send(state)
        try:
            for number in range(size):
                self._forks.append(_Fork(steps, self._ring[number][0], self._ring[(number + 1) % size][1]))
        except BaseException:
            self.close()
            raise

    def answers(self, taken: deque[Any], items: Iterator[Any]) -> Iterator[_Answer]:
        """For the items `taken` and then the rest, in order.

        It ends early when a team of twice the size is on offer, or at an item that does not pickle. The next item is
        then in `taken`.
        """
        self._dealer = threading.Thread(target=self._deal_and_collect, args=(taken, items), daemon=True)
        self._dealer.start()
        while (answer := self._answers.get()) is not None:
            if isinstance(answer, BaseException):
                raise answer
            with self._room:
                self._waiting_bytes -= len(answer)
                self._room.notify()
            yield pickle.loads(answer)

    def _deal_and_collect(self, taken: deque[Any], items: Iterator[Any]) -> None:
        busy: deque[_Fork] = deque()
        try:
            for message, fork in zip(self._messages(taken, items), cycle(self._forks)):
                if len(busy) == len(self._forks):
                    self._collect(busy.popleft())
                fork.send(message)
                busy.append(fork)
            while busy:
                self._collect(busy.popleft())
            self._answers.put(None)
        except BaseException as error:
            self._answers.put(error)

    def _messages(self, taken: deque[Any], items: Iterator[Any]) -> Iterator[bytes]:
        while taken and cores_on_offer() < 2 * len(self._forks) and not self._is_closed:
            try:
                message = pickle.dumps(taken[0], pickle.HIGHEST_PROTOCOL)
            except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
                return
            taken.popleft()
            yield message
            if not taken:
                taken.extend(islice(items, 1))

    def _collect(self, fork: "_Fork") -> None:
        with self._room:
            self._room.wait_for(lambda: self._waiting_bytes < AHEAD_BYTES or self._is_closed)
        answer = fork.receive()
        with self._room:
            self._waiting_bytes += len(answer)
        self._answers.put(answer)

    def close(self) -> None:
        with self._room:
            self._is_closed = True
            self._room.notify()
        for fork in self._forks:
            fork.kill()
        if self._dealer:
            self._dealer.join()
        for fork in self._forks:
            fork.close()
        for ends in self._ring:
            for end in ends:
                end.close()


class _Fork:
    def __init__(self, steps: Steps[Any, Any, Any], state_in: Connection, state_out: Connection) -> None:
        self._socket, theirs = socket.socketpair()
        self._is_killed = False
        with theirs:
            arguments = steps, theirs, state_in, state_out
            self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
            self._process.start()

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # It has died, which `receive` finds in its turn.
            _send(self._socket, message)

    def receive(self) -> bytearray:
        try:
            return _receive(self._socket)
        except (EOFError, ConnectionError):
            if self._is_killed:
                raise
            self._process.join()
            _die_with(self._process.exitcode or 0)

    def kill(self) -> None:
        self._is_killed = True
        self._process.kill()
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._process.join()
        self._process.close()
        self._socket.close()


def _die_with(exit_code: int) -> NoReturn:
    """End as the fork did, so that the engine explains its death as it would a worker's."""
    if exit_code < 0:
        faulthandler.disable()  # The fork has shown its own line.
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def _serve(steps: Steps[Any, Any, Any], task: socket.socket, state_in: Connection, state_out: Connection) -> None:
    gc.freeze()  # Collecting what was inherited would copy its pages, and could close the task's connections.
    _die_with_parent()
    with suppress(EOFError, ConnectionError):
        while True:
            answer = _answer(steps, pickle.loads(_receive(task)), state_in, state_out)
            _send(task, pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))


def _die_with_parent() -> None:
    """The kernel sees to it. A thread could not, while a map function holds the interpreter's lock."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid != os.getppid():  # It has died already.
        os._exit(1)


def _answer(steps: Steps[Any, Any, Any], item: Any, state_in: Connection, state_out: Connection) -> _Answer:
    """After an error the state is not passed on, as no later item is wanted."""
    values, outputs, state, failure = [], [], None, None
    try:
        item = steps.ahead(item)
        state = state_in.recv()
        for value in steps.in_turn(item, state):
            values.append(value)
        state_out.send(state)
    except BaseException as error:
        failure = error
    try:
        for value in values:
            outputs.append(steps.finish(value))
    except BaseException as error:
        failure = error
    return outputs, failure and sendable(failure), state


# A Connection moves 64 KiB at a time and waits for the interpreter's lock after each. These take a message in one call.
def _send(channel: socket.socket, message: bytes) -> None:
    channel.sendall(len(message).to_bytes(_SIZE_BYTES))
    channel.sendall(message)


def _receive(channel: socket.socket) -> bytearray:
    return _receive_exactly(channel, int.from_bytes(_receive_exactly(channel, _SIZE_BYTES)))


def _receive_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return data

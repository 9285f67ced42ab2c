import math
import time


class Outage:
    """A proxy's hook, which spoils every request for some `seconds` after the first that `starts` accepts."""

    def __init__(self, fault, seconds, starts=lambda request: True):
        self.fault, self.seconds, self.starts = fault, seconds, starts
        self.end = math.inf

    def __call__(self, request):
        if self.end == math.inf and self.starts(request):
            self.end = time.monotonic() + self.seconds
        return self.fault if time.monotonic() < self.end < math.inf else None


def on_a_tar(request):
    return request.path.endswith(".tar")

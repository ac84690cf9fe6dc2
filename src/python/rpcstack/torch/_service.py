"""The process's own handle on the variable service."""

import atexit
import functools
import os
import sys

import torch

from ..vars import Vars


def _complete_job(service: Vars, owner_pid: int) -> None:
    """After an uncaught exception, the other trainers must see a death."""
    if os.getpid() == owner_pid and not hasattr(sys, "last_value"):
        service.__exit__(None)


@functools.cache
def get_service() -> Vars:
    """Opens the handle on the first call, and leaves the job when the process exits."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        service = Vars(rank=torch.distributed.get_rank(), ranks=torch.distributed.get_world_size())
    else:
        service = Vars()
    atexit.register(_complete_job, service, os.getpid())
    return service

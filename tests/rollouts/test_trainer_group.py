import socket

import pytest
import torch

from core.engine.worker.training.trainer_group import TrainerGroup
from core.errors import RequestError
from core.messages.rollouts import JoinGroup


def test_a_port_that_accepts_but_is_no_store_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        op = JoinGroup("127.0.0.1", silent.getsockname()[1], 1, 2, 0.2, "weights", "gloo")
        with pytest.raises(RequestError, match=r"cannot join the group 'weights' .* no torch.distributed store"):
            TrainerGroup(op, 1, torch.device("cpu"))

"""Models whose tensors change in form as they train."""

import pytest
import reknit
import torch
from reknit.torch.state.adapters import adapter_for
from reknit.torch.state.codec import Codec
from torch import nn
from torch.nn.utils import parametrizations, prune


def restore(fresh, trained):
    codec, adapter = Codec({}, ()), adapter_for(fresh)
    with torch.no_grad():
        adapter.put(fresh, codec.decode(codec.encode(adapter.take(trained), {}), {}))


def test_buffers_come_back_in_their_new_shapes_and_can_still_be_resized():
    fresh, trained = nn.Module(), nn.Module()
    for module, bank, centre in (
        (fresh, torch.ones(0), None),
        (trained, torch.ones(3), torch.ones(2)),
    ):
        module.register_buffer("bank", bank)
        module.register_buffer("centre", centre)
    restore(fresh, trained)
    for module in fresh, trained:
        assert [each.tolist() for each in module.buffers()] == [[1, 1, 1], [1, 1]]
        assert [len(each.resize_(100)) for each in module.buffers()] == [100, 100]


@pytest.mark.parametrize(
    "change", [lambda layer: prune.identity(layer, "weight"), parametrizations.weight_norm]
)
def test_a_model_that_the_loop_has_rebuilt_is_refused_with_the_cure(change):
    with pytest.raises(reknit.UsageError, match=r'that form in set-up.*Missing key.*"weight"'):
        restore(nn.Linear(2, 2), change(nn.Linear(2, 2)))

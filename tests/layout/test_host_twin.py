import torch

from anychip.layout.host_twin import host_twin, keep_host_weights


def test_a_twin_follows_the_model_but_reads_again_only_weights_that_were_zeros_or_changed_shape():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Embedding(2, 2))
    torch.nn.init.zeros_(model[0].bias)
    first = host_twin(model)
    model[1] = torch.nn.Embedding(3, 2)
    for weight in model.parameters():
        weight.data = weight.data + 1  # New memory, as a device's would be.
    model[0].weight.requires_grad = False
    second = host_twin(model)
    assert torch.equal(second[0].weight, first[0].weight)
    assert not second[0].weight.requires_grad
    assert torch.equal(second[0].bias, model[0].bias)
    assert torch.equal(second[1].weight, model[1].weight)


def test_weights_are_kept_from_before_a_move_unless_they_are_not_made_yet():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LazyLinear(1))
    before = model[0].weight.detach().clone()
    keep_host_weights(model)
    model(torch.ones(2))
    model[0].weight.data = before + 1
    twin = host_twin(model)
    assert torch.equal(twin[0].weight, before)
    assert torch.equal(twin[1].weight, model[1].weight)

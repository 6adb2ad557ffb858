"""A vendor's ZeRO-1, written from the contract alone.

As DeepSpeed does, it lays all parameters end to end and gives each rank one range. The state is in an inner optimizer.
"""

from anychip.contracts import Zero1


class FlatRanges(Zero1):
    def __init__(self, context):
        self.group = context.groups.data

    def shard(self, optimizer, local):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        total = sum(parameter.numel() for parameter in parameters)
        start, stop = (total * rank // self.group.size for rank in (self.group.rank, self.group.rank + 1))
        self.ranges = {}
        for parameter in parameters:
            self.ranges[parameter] = slice(max(start, 0), max(stop, 0))
            start, stop = start - parameter.numel(), stop - parameter.numel()
        self.parts = {parameter: self.part(parameter, parameter.detach()) for parameter in parameters}
        groups = [{**group, "params": [self.parts[p] for p in group["params"]]} for group in optimizer.param_groups]
        self.inner = type(optimizer)(groups)

    def part(self, parameter, tensor):
        return tensor.view(-1)[self.ranges[parameter]]

    def joined(self, parameter, part):
        return self.group.all_gather(part).view_as(parameter)

    def reduces(self, parameter):
        return True

    def reduce_gradients(self, parameters):
        for parameter in parameters:
            mean = self.group.all_reduce(parameter.grad.clone(), "mean")
            self.gradient_slice(parameter).copy_(self.part(parameter, mean))

    def gradient_slice(self, parameter):
        return self.part(parameter, parameter.grad)

    def step(self, optimizer):
        for inner, outer in zip(self.inner.param_groups, optimizer.param_groups, strict=True):
            inner["lr"] = outer["lr"]
        for parameter, part in self.parts.items():
            part.grad = None if parameter.grad is None else self.gradient_slice(parameter)
        self.inner.step()
        for parameter, part in self.parts.items():
            parameter.detach().copy_(self.joined(parameter, part))

    def gather_state(self, parameter, state, keep):
        own = self.inner.state[self.parts[parameter]]
        return {key: self.joined(parameter, value) if value.ndim else value for key, value in own.items()}

    def scatter_state(self, parameter, state):
        own = {key: (self.part(parameter, value) if value.ndim else value).clone() for key, value in state.items()}
        self.inner.state[self.parts[parameter]] = own
        return {}

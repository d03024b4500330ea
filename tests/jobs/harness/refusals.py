"""One rank tries every call that its backend refuses, while its peer waits in a good one."""

# Rank 1 first learns what is refused from the backend itself, in a group of its own.
TRY_REFUSED_CALLS = """
import itertools, warnings
warnings.simplefilter("ignore")
alone = [dist.new_group([member]) for member in range(2)][rank]
Op = dist.ReduceOp


def calls(make, op, group):
    many = lambda: [make() for _ in range(group.size())]
    whole = lambda: make(group.size())
    how = {"group": group, "async_op": True}
    yield lambda: dist.all_reduce(make(), op, **how)
    yield lambda: dist.reduce(make(), 1, op, **how)
    yield lambda: dist.reduce_scatter(make(), many(), op, **how)
    yield lambda: dist.reduce_scatter_tensor(make(), whole(), op, **how)
    yield lambda: dist.all_reduce_coalesced(many(), op, **how)
    if op == Op.SUM:
        yield lambda: dist.broadcast(make(), 1, **how)
        yield lambda: dist.all_gather(many(), make(), **how)
        yield lambda: dist.all_gather_into_tensor(whole(), make(), **how)
        yield lambda: dist.all_gather_coalesced([[part] for part in many()], [make()], **how)
    # ProcessGroupNCCL refuses these dtypes only inside a NCCL group, which it leaves open for good.
    if op == Op.SUM and (device == "cpu" or torch.__version__ >= "2.16" or make().is_floating_point()):
        yield lambda: dist.all_to_all(many(), many(), **how)
        yield lambda: dist.all_to_all_single(whole(), whole(), **how)


def is_refused(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError):
        return True
    return False


def zeros(dtype=torch.float32, change=lambda tensor: tensor, width=2):
    return lambda parts=1: change(torch.zeros(2 * parts, width, dtype=dtype).to(device))


kinds = [(zeros(dtype), Op.SUM) for dtype in (torch.float32, torch.int16, torch.uint32, torch.complex64)]
kinds += [(zeros(torch.int32), Op.BAND), (zeros(torch.bool), Op.AVG)]
kinds += [(zeros(change=torch.Tensor.cpu), Op.SUM)]
kinds += [(zeros(change=lambda tensor: tensor[:, ::2], width=4), Op.SUM)]
kinds += [(zeros(change=lambda tensor: tensor.t().contiguous().t()), Op.SUM)]
if device == "cpu":
    kinds += [(zeros(change=torch.Tensor.to_sparse), Op.SUM)]
if rank == 1:
    refused = [
        in_world
        for make, op in kinds
        for on_its_own, in_world in zip(calls(make, op, alone), calls(make, op, dist.group.WORLD))
        if is_refused(on_its_own)
    ]
    wait_for_file("waiting")
    assert len(refused) > 5 and all(map(is_refused, refused))
total = torch.ones(3).to(device)
work = dist.all_reduce(total, async_op=True)
Path("waiting").touch()
work.wait()
say(total[0].item())
"""

"""Each fused stage against its PyTorch twin: results, every gradient by itself, and what is kept in between."""

import gc
import importlib
import random
import weakref
from itertools import chain

import pytest
import torch
from compile_ahead import SHARED_MEMORY, compile_ahead
from helpers import error, random_ids, random_model
from transformers.loss.loss_utils import ForCausalLMLoss

from rwkv7 import Rwkv7Cache, Rwkv7Config, rwkv7_mixing
from rwkv7.loss_rwkv7 import causal_lm_loss
from rwkv7.modeling_rwkv7 import Rwkv7GroupNorm, Rwkv7LayerNorm

pytest.importorskip("triton")
heads = importlib.import_module("rwkv7.rwkv7_triton_mixing_heads")

TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
SHAPES = [(128, 64), (72, 24), pytest.param(2560, 64, marks=pytest.mark.gpu)]  # width and head size


def leaves(count, *shape, **kwargs):
    return [torch.randn(shape, **kwargs).requires_grad_() for _ in range(count)]


def randomized(norm, device, dtype):
    for parameter in norm.parameters():
        parameter.data.normal_(0.5, 0.5)
    return norm.to(device, dtype)


def assert_twins_agree(stage, inputs, dtype):
    """`stage(backend)` returns tensors. They and the gradients of `inputs` must match, and repeat exactly."""

    def run(backend):
        outputs = stage(backend)
        generator = torch.Generator().manual_seed(1)
        grads = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]

    fused = run("triton")
    for index, (actual, expected) in enumerate(zip(fused, run("torch"), strict=True)):
        assert actual.dtype == expected.dtype
        assert error(actual, expected) < TOLERANCE[dtype], index
    with torch.no_grad():
        assert all(map(torch.equal, stage("triton"), fused))
    if fused[0].is_cuda:
        assert all(map(torch.equal, run("triton"), fused))


def differentiable(forward_launcher, backward_launcher, *tensors):
    """A stage's two launchers, joined for autograd."""

    class Stage(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *_: forward_launcher())
        backward = staticmethod(lambda ctx, *grads: tuple(chain(*backward_launcher(grads))))

    return Stage.apply(*tensors)


def check_norm_shift_mix(device, dtype, shape, mixers, offsets=None, resumes=True, bias=True):
    batch, _, width = shape
    config = Rwkv7Config(hidden_size=width, head_dim=8, norm_bias=bias)
    norm = randomized(Rwkv7LayerNorm(config), device, dtype)
    cu_seqlens = None if offsets is None else torch.tensor(offsets, dtype=torch.int32, device=device)
    (hidden,) = leaves(1, *shape, device=device)
    update = leaves(1, *shape, device=device, dtype=dtype)[0] if mixers == 1 else None
    previous = leaves(1, len(offsets) - 1 if offsets else batch, width, device=device)[0] if resumes else None
    mixers = leaves(mixers, 1, 1, width, device=device, dtype=dtype)

    def stage(backend):
        summed, blends, last = rwkv7_mixing.norm_shift_mix(hidden, update, norm, mixers, previous, cu_seqlens, backend)
        return summed, *blends, last

    inputs = [x for x in (hidden, update, previous, *mixers, *norm.parameters()) if x is not None]
    assert_twins_agree(stage, inputs, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "size"), SHAPES)
@pytest.mark.parametrize("mixers", [1, 6])
def test_norm_shift_mix(device, dtype, width, size, mixers):
    check_norm_shift_mix(device, dtype, (3, 17, width), mixers, bias=size == 64)


def test_norm_shift_mix_on_any_packing(device):
    chance = random.Random(0)
    packings = [[0, 2, 3], [0, 1, 2, 3], [0, 0, 0], [0, 0, 40, 40], [40, 40], [5, 9, 9]]
    packings += [sorted(chance.choices(range(0, 41, 2), k=chance.randint(2, 40))) for _ in range(8)]
    for index, offsets in enumerate(packings):
        check_norm_shift_mix(device, torch.float32, (1, 40, 128), 1, offsets, resumes=index % 3 != 1)
    for batch, length in [(1, 1), (33, 1), (2, 16)]:
        check_norm_shift_mix(device, torch.float32, (batch, length, 128), 1, resumes=batch > 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "size"), SHAPES)
def test_wkv_inputs(device, dtype, width, size):
    k, v, v_first, *gates = inputs = leaves(6, 2, 35, width, device=device, dtype=dtype)
    *biases, k_k, k_a = weights = leaves(5, 1, 1, width, device=device, dtype=dtype)
    gates[0].data[0] *= 20  # both extremes of decay

    def backward(grads):
        d_w_log, d_k, d_v, d_a, d_b = grads  # The gradients of k and v each come in two parts.
        parts = d_w_log, 2 * d_k, 2 * d_v, d_a, d_b, -d_k, -d_v
        return heads.stage_gradients(tuple(inputs), weights, True, parts, size)

    def stage(backend):
        def forward():
            return rwkv7_mixing.wkv_inputs(k, v, v_first, gates, biases, k_k, k_a, size, backend)

        return forward() if backend == "torch" else differentiable(forward, backward, *inputs, *weights)

    assert_twins_agree(stage, inputs + weights, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "size"), SHAPES)
def test_wkv_output(device, dtype, width, size):
    norm = randomized(Rwkv7GroupNorm(Rwkv7Config(hidden_size=width, head_dim=size), 0), device, dtype)
    rows = leaves(4, 35, 2, width // size, size, device=device, dtype=dtype)
    (gate,) = leaves(1, 2, 35, width, device=device, dtype=dtype)
    (r_k,) = leaves(1, width // size, size, device=device, dtype=dtype)
    weights = [*norm.parameters(), r_k]

    def stage(backend):
        inputs = *(x.transpose(0, 1) for x in rows), gate

        def forward():
            return rwkv7_mixing.wkv_output(*inputs, norm, r_k, backend)

        def backward(grads):
            return heads.stage_gradients(tuple(x.contiguous() for x in inputs), weights, True, grads, size, norm.eps)

        return [forward() if backend == "torch" else differentiable(forward, backward, *inputs, *weights)]

    assert_twins_agree(stage, [*rows, gate, *weights], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "size"), [(100, 1), (4096, 1), (100, 1000)])
def test_squared_relu(device, dtype, width, size):
    (x,) = leaves(1, 2, 5, width, device=device, dtype=dtype)

    def stage(backend):
        activations, scale = rwkv7_mixing.squared_relu(x * size, backend)
        return [activations if scale is None else activations * scale / size**2]

    assert_twins_agree(stage, [x], dtype)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [97, 5000])
def test_loss_is_that_of_transformers(device, backend, dtype, vocab, monkeypatch):
    monkeypatch.setattr("rwkv7.loss_rwkv7.PIECE_ELEMENTS", 5 * vocab)
    logits = (8 * torch.randn(2, 6, vocab, device=device, dtype=dtype)).requires_grad_()
    labels = torch.randint(vocab, (2, 6), device=device)
    labels[0, 2:4] = -100
    before = logits.detach().clone()
    for kwargs in {}, {"num_items_in_batch": torch.tensor(23)}, {"shift_labels": labels.flip(1)}:
        actual = causal_lm_loss(logits, labels, backend=backend, **kwargs)
        expected = ForCausalLMLoss(logits, labels, vocab, **kwargs)
        assert error(actual, expected) < 1e-6
        assert error(*(torch.autograd.grad(loss, logits)[0] for loss in (actual, expected))) < TOLERANCE[dtype]
    assert torch.equal(logits, before)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_loss_has_a_second_derivative(device, backend):
    (logits,), labels = leaves(1, 2, 6, 97, device=device), torch.randint(97, (2, 6), device=device)
    losses = causal_lm_loss(logits, labels, backend=backend), ForCausalLMLoss(logits, labels, 97)
    first = [torch.autograd.grad(loss, logits, create_graph=True)[0] for loss in losses]
    assert error(*(torch.autograd.grad(grad.square().sum(), logits)[0] for grad in first)) < 1e-5


def test_loss_refuses_labels_that_do_not_fit():
    logits = torch.randn(2, 6, 97)
    with pytest.raises(ValueError, match="do not match"):
        causal_lm_loss(logits, torch.zeros(2, 5))
    with pytest.raises(RuntimeError, match="out of bounds"):
        causal_lm_loss(logits, torch.full((2, 6), 97))


@pytest.mark.parametrize("name", ["ln1", "ln2", "att.ln_x"])
def test_a_hooked_norm_is_called(device, name):
    model = random_model(device, num_hidden_layers=1)
    ids = random_ids(model, 1, 20)
    plain = model(ids).logits
    model.rwkv7.blocks[0].get_submodule(name).register_forward_hook(lambda module, args, output: output.flip(-1))
    model.config.backend = "torch"
    expected = model(ids).logits
    model.config.backend = "triton"
    assert error(model(ids).logits, expected) < 1e-5 < 0.1 < error(plain, expected)


@pytest.mark.parametrize("trained", ["a1", "g2", "r_k", "x_w", "att.output"])
def test_one_weight_trained_alone_and_only_through_the_state(device, trained):
    model = random_model(device, num_hidden_layers=2, hidden_size=64, intermediate_size=64)
    weights = [
        weight for name, weight in model.named_parameters() if weight.requires_grad_(trained in name).requires_grad
    ]
    ids = random_ids(model, 1, 4)

    def gradient(backend):
        model.config.backend = backend
        model(ids, cache=(cache := Rwkv7Cache()))
        return torch.autograd.grad(cache.states[-1][1].square().sum(), weights[0])[0]

    assert error(gradient("triton"), gradient("torch")) < 1e-4


def watch_inputs(modules):
    """Weak references to the memory of each module's input."""
    storages = []
    for module in modules:
        module.register_forward_pre_hook(lambda _, args: storages.append(weakref.ref(args[0].untyped_storage())))
    return storages


def test_cheap_results_are_remade_instead_of_kept(device, monkeypatch):
    model = random_model(device, num_hidden_layers=1, backend="triton").train()
    block, ids = model.rwkv7.blocks[0], random_ids(model, 1, 20)
    cheap = watch_inputs([block.att.receptance, block.att.key, block.att.value, block.att.output, block.ffn.key])

    def operator_inputs(size, inputs, weights):
        results = heads.operator_inputs(size, inputs, weights)
        cheap.extend(weakref.ref(x.untyped_storage()) for x in (*inputs[3:], *results))
        return results

    monkeypatch.setattr("rwkv7.rwkv7_triton_mixing_training.operator_inputs", operator_inputs)
    loss = model(ids, labels=ids).loss
    gc.collect()
    assert [storage() is None for storage in cheap] == [True] * 13
    remade = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert all(storage() is None for storage in cheap)
    assert all(map(torch.equal, remade, torch.autograd.grad(loss, list(model.parameters()))))

    del cheap[13:]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):  # The caller's hooks win.
        loss = model(ids, labels=ids).loss
    assert [storage() is None for storage in cheap[13:]] == [False] * 3 + [True] * 8 + [False] * 2
    assert all(map(torch.equal, remade, torch.autograd.grad(loss, list(model.parameters()))))


def test_a_graph_that_is_dropped_frees_its_memory(device):
    model = random_model(device, num_hidden_layers=1, backend="triton").train()
    kept = watch_inputs([model.rwkv7.blocks[0].ffn, model.rwkv7.blocks[0].ffn.value])
    logits = model(random_ids(model, 1, 20)).logits
    assert all(storage() is not None for storage in kept)
    del logits
    gc.collect()
    assert [storage() for storage in kept] == [None, None]


def test_changing_a_weight_before_the_backward_pass_is_noticed(device):
    model = random_model(device, num_hidden_layers=1, backend="triton").train()
    logits = model(random_ids(model, 1, 20)).logits
    with torch.no_grad():
        model.rwkv7.blocks[0].att.x_r += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


def launch_all(width, dtype):
    """Every kernel, forward and backward, on three layouts."""
    from rwkv7.loss_rwkv7 import CrossEntropy
    from rwkv7.rwkv7_triton_loss import log_sum_exp, logits_gradient
    from rwkv7.rwkv7_triton_mixing_relu import SquaredRelu
    from rwkv7.rwkv7_triton_mixing_shift import NormShiftMix

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)

    for batch, length, segments in (2, 64, None), (1, 1, None), (1, 37, 16):
        x, hidden, weight = empty(batch, length, width), empty(batch, length, width, dtype=torch.float32), empty(width)
        cut = (empty(segments + 1, dtype=torch.int32), empty(segments, width, dtype=torch.float32)) if segments else ()
        cut = cut or (None, None)
        outputs = [
            *NormShiftMix.apply(1e-5, dtype, None, hidden, *cut, *[weight] * 8),
            *NormShiftMix.apply(1e-5, dtype, x, hidden, *cut, *[weight] * 3),
            SquaredRelu.apply(empty(batch, length, 4 * width))[0],
            CrossEntropy.apply(empty(length, 65536), empty(length, dtype=torch.long), log_sum_exp, logits_gradient),
        ]
        results = heads.operator_inputs(64, [x] * 6, [weight] * 5)
        heads.stage_gradients((x,) * 6, [weight] * 5, True, (*results, x, x), 64)
        heads.gated_output(1e-5, (*results[1:], x), [weight] * 3)
        heads.stage_gradients((x,) * 5, [weight] * 3, True, (x,), 64, 1e-5)
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float16), (90, torch.bfloat16)])
def test_each_kernel_compiles_once_and_fits(capability, dtype):
    kernels = compile_ahead(capability, launch_all, 2048, dtype)
    assert len(kernels) == 12
    for kernel in kernels:
        assert (kernel.spills, kernel.shared <= SHARED_MEMORY[capability]) == (0, True), kernel.name


@pytest.mark.gpu
def test_a_graph_follows_its_offsets():
    norm = randomized(Rwkv7LayerNorm(Rwkv7Config(hidden_size=128)), "cuda", torch.float32)
    hidden, (previous,), mixers = (torch.randn(1, rows, 128, device="cuda") for rows in (40, 3, 1))
    cu_seqlens = torch.tensor([0, 10, 20, 40], dtype=torch.int32, device="cuda")

    @torch.no_grad()
    def stage(backend):
        return rwkv7_mixing.norm_shift_mix(hidden, hidden, norm, [mixers], previous, cu_seqlens, backend)

    stage("triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, (blend,), last = stage("triton")
    cu_seqlens.copy_(torch.tensor([0, 7, 7, 31]))
    graph.replay()
    _, (expected_blend,), expected_last = stage("torch")
    assert max(error(blend, expected_blend), error(last, expected_last)) < TOLERANCE[torch.float32]


@pytest.mark.gpu
@torch.no_grad()
def test_tensors_above_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    x = torch.randn(1, 2**20 + 64, 2048, device="cuda", dtype=torch.bfloat16)
    config, weight = Rwkv7Config(hidden_size=2048), x[0, 0].clone()
    layer_norm, group_norm = Rwkv7LayerNorm(config).to(x), Rwkv7GroupNorm(config, 0).to(x)
    stages = [
        lambda x, backend: rwkv7_mixing.norm_shift_mix(x.float(), None, layer_norm, [weight], None, None, backend)[1][
            0
        ],
        lambda x, backend: rwkv7_mixing.wkv_inputs(x, x, x, [x] * 3, [weight] * 3, weight, weight, 64, backend)[4],
        lambda x, backend: rwkv7_mixing.wkv_output(
            *[x.unflatten(2, (32, 64))] * 4, x, group_norm, weight.view(32, 64), backend
        ),
        lambda x, backend: rwkv7_mixing.squared_relu(x, backend)[0],
    ]
    for stage in stages:
        assert error(stage(x, "triton")[:, -32:], stage(x[:, -33:], "torch")[:, 1:]) < TOLERANCE[x.dtype]
        torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["a1", "g2"])
@pytest.mark.parametrize("layout", [lambda w: w.t().contiguous().t(), lambda w: w.repeat_interleave(2, 1)[:, ::2]])
def test_a_low_rank_weight_with_other_strides_gives_the_same_logits(device, name, layout):
    model = random_model(device, torch.float16, backend="triton", hidden_size=64, num_hidden_layers=1)
    ids = torch.arange(5, device=device)[None]
    with torch.no_grad():
        expected = model(ids, use_cache=False).logits
        weight = getattr(model.rwkv7.blocks[0].att, name)
        weight.data = layout(weight)
        assert error(model(ids, use_cache=False).logits, expected) < 3e-3

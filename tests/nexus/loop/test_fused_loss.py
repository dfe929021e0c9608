"""The fused head of unmodified models, against the same models with all their logits."""

import copy
import ctypes
import pickle
from functools import partial
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nexus.training import (
    CompileConfig,
    Distillation,
    Recipe,
    Switches,
    Teacher,
    apply_recipe,
)
from nexus.training.distributed import DDPConfig
from nexus.training.gradient_methods import SelectiveCheckpoint, SelectiveCheckpointConfig
from nexus.training.loop import cross_entropy, get_loss_path
from nexus.training.losses import DistillationLoss, select_top_k_logits
from nexus.training.losses._deferred_logits import DeferredLogits
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import Sophia
from nexus_bench.workloads.decoder import Decoder
from tests.support.graph_counter import GraphCounter
from tests.support.head_chunks import limit_chunks
from tests.support.parallel_training import (
    DDP,
    FSDP2,
    MESHES,
    build_hf_model,
    build_sgd,
    gather_full_tensor,
    make_batch,
    make_zero_options,
    train_model,
)
from tests.support.peak_memory import measure_peak

CLASSES = 4096
MOE = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
pytestmark = pytest.mark.filterwarnings("ignore:.*boxed")


def build_hf(family="Llama", **options):
    return build_hf_model(family, vocab_size=CLASSES, num_hidden_layers=1, **options)


def build_decoder(tied=True):
    return Decoder(2, 24, 4, CLASSES, tied)


def build_lora(targets=("q_proj",), **options):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(build_hf(), config)


def build_bart():
    sizes = {
        f"{part}_{name}": 1
        for part in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=CLASSES, d_model=8, **sizes)
    model = transformers.BartForConditionalGeneration(config)
    model.final_logits_bias.normal_()
    return model


def build_bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=CLASSES, num_attention_heads=2, **sizes)
    return transformers.BertForMaskedLM(config)


class PostProcessed(nn.Module):
    def __init__(self, process):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.process = process

    def forward(self, tokens):
        return self.process(self.head(self.embedding(tokens)))


def build_seeded(build):
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():  # large logits, on which a missing soft cap shows
        for parameter in model.parameters():
            parameter.normal_(1 if parameter.ndim == 1 else 0, 0.4)
    return model


def make_dict_batch():
    tokens, labels = make_batch(4, 9, seed=0)
    return {"input_ids": tokens, "labels": labels}


def compute_plain_loss(model, batch):
    if isinstance(batch, dict):
        return model(**batch).loss
    output = model(batch[0])
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch[1].flatten())


def differentiate(loss, model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    return loss, torch.autograd.grad(loss, trainable, materialize_grads=True)


def assert_matches_plain_loss(build, batch, path, prepare=lambda model: None):
    model, reference = build_seeded(build), build_seeded(build)
    expected = differentiate(compute_plain_loss(reference, batch), reference)
    prepare(model)
    for _ in range(2):  # the first pass is the one that discovers a fallback
        actual = differentiate(cross_entropy(model, batch), model)
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        assert get_loss_path(model) == path


FAMILIES = {
    "tied": partial(build_hf, tie_word_embeddings=True),
    "soft cap": partial(build_hf, "Gemma2", final_logit_softcapping=2.0),
    "logit scale": partial(build_hf, "Cohere", logit_scale=0.3),
    "logit divisor": partial(build_hf, "Granite", logits_scaling=4.0),
    "bias": partial(build_hf, "Phi", partial_rotary_factor=1.0),
    "router loss": partial(build_hf, "Mixtral", intermediate_size=32, **MOE),
    "lora": build_lora,
    "lora on the head": partial(build_lora, ["q_proj", "lm_head"]),
    "trainable head copy": partial(build_lora, modules_to_save=["lm_head"]),
    "prompt": lambda: peft.get_peft_model(
        build_hf(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
    "seq2seq": build_bart,
    "masked": build_bert,
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("family", FAMILIES)
def test_fused_loss_equals_the_models_own(family):
    assert_matches_plain_loss(FAMILIES[family], make_dict_batch(), "fused")


def mask_through_view(logits):
    logits[..., 100:].fill_(-5)
    return logits


def mutate_base_of_view(logits):
    view = logits.view(logits.shape)
    logits.mul_(3)
    return view


def mutate_copy_of_slice(logits):
    copied = logits[..., :4000].contiguous()
    copied.view(-1, 4000).div_(2)
    return copied + logits[..., 96:]


def halve_gradient(logits):
    logits.register_hook(lambda grad: grad / 2)
    return logits


def replace_data(logits):
    logits.data = logits.data * 2
    return logits


def write_through_pointer(logits):
    assert logits.data_ptr()
    ctypes.c_float.from_address(logits.data_ptr()).value = 9
    return logits


class Halve(torch.autograd.Function):
    forward = staticmethod(lambda _, logits: logits / 2)
    backward = staticmethod(lambda _, grad: grad * 7)


@pytest.mark.parametrize(
    ("process", "reader"),
    [
        (lambda z: z, None),
        (lambda z: 2 * torch.tanh(z[..., :4000].float() / 3).contiguous() * 0.5, None),
        (lambda z: z.reshape(-1, CLASSES)[:].view(z.shape) + torch.linspace(0, 1, CLASSES), None),
        (lambda z: z.tanh().tanh(), "tanh"),
        (lambda z: z * 2 + torch.linspace(0, 1, CLASSES), "add"),
        (lambda z: 3 / (z + 50), "add"),
        (lambda z: z.bfloat16().float(), "_to_copy"),
        (lambda z: z.div_(2), "div_"),
        (mask_through_view, "slice"),
        (mutate_base_of_view, "mul_"),
        (mutate_copy_of_slice, "view"),
        (lambda z: z[..., :4000].reshape(-1).view(4, 9, -1), "slice"),
        (Halve.apply, "div"),
        (halve_gradient, "register_hook"),
        (lambda z: z.retain_grad() or z, "retain_grad"),
        (replace_data, "detach"),
        (write_through_pointer, "data_ptr"),
        (lambda z: z * z.tolist()[0][0][0], "tolist"),
        (lambda z: z.unsqueeze_(0)[0], "unsqueeze_"),
        (lambda z: checkpoint(lambda z: (z * 2).sin(), z, use_reentrant=False), "mul"),
    ],
)
def test_any_code_after_the_head_gives_the_plain_result(process, reader):
    build, batch = partial(PostProcessed, process), make_batch(4, 9, seed=0)
    path = "fused" if reader is None else f"plain (the model reads its logits with {reader})"
    assert_matches_plain_loss(build, batch, path)


def test_a_models_own_label_smoothing_is_kept():
    def build():
        model = build_hf()
        model.loss_function = lambda logits, labels, **_: F.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.2
        )
        return model

    path = "plain (the model reads its logits with _log_softmax)"
    assert_matches_plain_loss(build, make_dict_batch(), path)


def test_a_hook_receives_real_logits_while_it_is_registered():
    model, batch, outputs = build_decoder(), make_batch(4, 9, seed=0), []
    with model.head.register_forward_hook(lambda _, __, output: outputs.append(output)):
        cross_entropy(model, batch)
    assert get_loss_path(model) == "plain (a hook on Linear receives the logits)"
    assert type(outputs[0]) is torch.Tensor
    cross_entropy(model, batch)
    assert get_loss_path(model) == "fused"


class WithOwnLoss(PostProcessed):
    """`process` receives the model, the hidden states and the labels, and returns the loss."""

    def forward(self, input_ids, labels):
        return SimpleNamespace(loss=self.process(self, self.embedding(input_ids), labels))


def score_hidden_states(model, hidden, labels):
    return F.cross_entropy(model.head(hidden.sin()).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    "run_region", [partial(checkpoint, use_reentrant=False), SelectiveCheckpoint()]
)
def test_a_model_that_checkpoints_its_own_head_runs_the_plain_loss(run_region):
    def process(model, hidden, labels):
        return run_region(lambda rows: score_hidden_states(model, rows, labels), hidden)

    path = "plain (the head is in a checkpointed block)"
    assert_matches_plain_loss(partial(WithOwnLoss, process), make_dict_batch(), path)


def test_a_model_may_score_more_tokens_than_it_has_labels_on_a_gpu():
    def score_twice(model, hidden, labels):
        return score_hidden_states(model, torch.cat([hidden, -hidden]), labels.repeat(2, 1))

    with mock.patch("nexus.training.loop.fused_loss.is_asynchronous", return_value=True):
        assert_matches_plain_loss(partial(WithOwnLoss, score_twice), make_dict_batch(), "fused")


def test_a_weight_that_overrides_linear_is_not_bypassed():
    class SquashingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            args = (args[0].tanh(), *args[1:]) if func is F.linear else args
            return super().__torch_function__(func, types, args, kwargs)

    def build():
        model = PostProcessed(lambda z: z.as_subclass(torch.Tensor))
        head = model.head
        head.forward = lambda x: F.linear(x, head.weight.as_subclass(SquashingTensor), head.bias)
        return model

    path = "plain (the head is quantized, not called, or compiled elsewhere)"
    assert_matches_plain_loss(build, make_batch(4, 9, seed=0), path)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_function_transforms_and_forward_mode_run_the_plain_loss():
    def differentiate_input(compute_loss):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(hidden, hidden.cos())
            tangent = forward_ad.unpack_dual(compute_loss(model, (dual, targets))).tangent
        return tangent, torch.func.grad(lambda x: compute_loss(model, (x, targets)))(hidden)

    model, hidden = nn.Sequential(nn.Linear(8, CLASSES)), torch.randn(4, 9, 8)
    targets = make_batch(4, 9, seed=0)[1]
    assert_close(differentiate_input(cross_entropy), differentiate_input(compute_plain_loss))
    assert "torch.func" in get_loss_path(model)


def test_a_backbone_whose_head_was_removed_still_trains():
    def build():
        model = build_bert()
        model.cls = nn.Linear(8, CLASSES)  # `get_output_embeddings` now raises
        return model

    assert_matches_plain_loss(build, make_dict_batch(), "fused")


def test_logits_that_are_read_only_in_evaluation_do_not_end_fusion():
    model = PostProcessed(lambda z: z if torch.is_grad_enabled() else z.clamp(max=50))
    step, batch = apply_recipe(model, Recipe(build_sgd)), make_batch(4, 9, seed=0)
    step.evaluate([batch])
    assert get_loss_path(model) == "plain (the model reads its logits with clamp)"
    step(batch)
    assert get_loss_path(model) == "fused"


def build_fused_adamw(model):
    """Its kernel does not increment the weights' version counters."""
    return torch.optim.AdamW(model.parameters(), 1, fused=True)


def test_logits_that_the_model_stores_are_those_before_the_update():
    model = PostProcessed(lambda z: setattr(model, "last_logits", z) or z)
    batch = make_batch(4, 9, seed=0)
    expected = model(batch[0]).detach()
    apply_recipe(model, Recipe(build_fused_adamw))(batch)
    assert_close(model.last_logits.detach(), expected)
    assert get_loss_path(model) == "plain (the model reads its logits with self.last_logits)"


@pytest.mark.parametrize("optimizer", [build_sgd, build_fused_adamw])
def test_logits_that_outlive_an_update_are_not_silently_wrong(optimizer):
    kept = []
    step = apply_recipe(PostProcessed(lambda z: kept.append(z) or z), Recipe(optimizer))
    step(make_batch(4, 9, seed=0))
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        kept[0].argmax(-1)


@pytest.mark.parametrize(
    ("build", "recipe", "path"),
    [
        (build_decoder, {"checkpointing": SelectiveCheckpointConfig("all")}, "fused"),
        (build_decoder, {"checkpointing": SelectiveCheckpointConfig("auto", budget=0.7)}, "fused"),
        (build_decoder, {"step_in_backward": True}, "fused"),
        (build_decoder, {"switches": Switches(inference_mode=True)}, "fused"),
        (build_decoder, {"precision": PrecisionConfig("fp16")}, "fused"),
        (build_decoder, {"switches": Switches(fused_loss=False)}, "plain (fused_loss=False)"),
        (partial(Decoder, 1, 8, 2, 256, False), {}, "plain (no linear head with 4096 or more"),
        (
            lambda: nn.Sequential(nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)),
            {"checkpointing": SelectiveCheckpointConfig("all", segment_length=2)},
            "plain (the head is in a checkpointed block)",
        ),
        (
            partial(build_decoder, tied=False),
            {"precision": PrecisionConfig("fp8", convert_head=True)},
            "plain (the head is quantized",
        ),
    ],
)
def test_step_reports_how_the_loss_ran(build, recipe, path):
    step = apply_recipe(build(), Recipe(lambda m: torch.optim.SGD(m.parameters(), 0.1), **recipe))
    batch = make_batch(2, 5, seed=0)
    before = step.evaluate([batch])
    assert step(batch).loss.item() == pytest.approx(before, rel=1e-3)
    assert get_loss_path(step.model).startswith(path)


def test_other_callers_see_an_unmodified_model():
    model, batch = build_hf(), make_dict_batch()
    attributes = [set(vars(module)) for module in model.modules()]
    cross_entropy(model, batch).backward()
    with pytest.raises(IndexError):
        cross_entropy(model, batch | {"input_ids": batch["input_ids"] + CLASSES})
    assert [set(vars(module)) for module in model.modules()] == attributes
    for duplicate in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(duplicate(**batch).logits) is torch.Tensor


def test_a_batch_without_targets_has_zero_loss_and_gradients():
    model, batch = build_hf(), make_dict_batch()
    batch["labels"][:] = -100
    loss, gradients = differentiate(cross_entropy(model, batch), model)
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("batch", [make_dict_batch(), make_batch(4, 9, 0)], ids=["dict", "pair"])
def test_count_is_copied_before_the_forward_pass_on_a_gpu(batch):
    with mock.patch("nexus.training.loop.fused_loss.is_asynchronous", return_value=True):
        assert_matches_plain_loss(build_hf, batch, "fused")


@pytest.mark.parametrize("top_k", [None, 8])
@pytest.mark.parametrize("options", [{}, {"learnable": True, "hard_weight": 0.3}])
def test_distillation_is_fused(options, top_k):
    batch, results = make_batch(4, 9, seed=0), []
    logits = Teacher(build_seeded(build_decoder))(batch[0])
    logits = select_top_k_logits(logits, top_k, 2.0) if top_k else logits
    for fused_loss in (True, False):
        student = build_seeded(FAMILIES["soft cap"])
        distillation = Distillation(student, None, DistillationLoss(**options))
        recipe = Recipe(build_sgd, switches=Switches(fused_loss=fused_loss))
        step = apply_recipe(distillation.model, recipe, objective=distillation.objective)
        results.append((step((*batch, logits)).loss, list(step.model.parameters())))
        assert (get_loss_path(step.model) == "fused") == fused_loss
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("estimator", ["gauss_newton", "hutchinson"])
def test_sophias_estimate_is_unchanged(estimator):
    def estimate(fused_loss):
        optimizer = lambda model: Sophia(model.parameters(), estimator=estimator)  # noqa: E731
        recipe = Recipe(optimizer, switches=Switches(fused_loss=fused_loss))
        step = apply_recipe(build_seeded(build_decoder), recipe)
        step(make_batch(4, 9, seed=0))
        return [state["hessian"] for state in step.optimizer.state.values()]

    with mock.patch.object(DeferredLogits, "get_value", side_effect=AssertionError):
        assert_close(estimate(True), estimate(False), rtol=1e-3, atol=1e-6)


def test_evaluation_holds_one_chunk_of_logits():
    step, batch = apply_recipe(build_decoder(), Recipe(build_sgd)), make_batch(8, 64, seed=0)
    with limit_chunks(16 * CLASSES):
        assert measure_peak(lambda: step.evaluate([batch]))[1] < 8 * 64 * CLASSES * 4 / 4


@pytest.mark.parametrize(
    ("family", "batch"),
    [
        ("decoder", make_batch(4, 9, seed=0)),
        *(
            pytest.param(name, make_dict_batch(), marks=pytest.mark.slow)
            for name in ("soft cap", "lora on the head")
        ),
    ],
)
def test_a_model_that_is_compiled_whole_is_fused_without_a_graph_break(family, batch):
    with GraphCounter() as graphs:
        build = FAMILIES.get(family, build_decoder)
        assert_matches_plain_loss(build, batch, "fused", CompileConfig().apply)
    assert graphs.count == 1
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.slow
def test_a_graph_break_after_the_head_does_not_compile_the_fused_loss():
    build = partial(PostProcessed, lambda z: torch._dynamo.graph_break() or z * 2)
    with GraphCounter() as graphs:
        assert_matches_plain_loss(build, make_batch(4, 9, seed=0), "fused", CompileConfig().apply)
    assert graphs.count == 1


@pytest.mark.slow
def test_a_model_that_the_user_compiled_runs_the_plain_loss_in_one_graph():
    with GraphCounter() as graphs:
        model = torch.compile(build_decoder())
        losses = [cross_entropy(model, make_batch(4, 9, seed=0)) for _ in range(3)]
    assert graphs.count == 1
    assert "compiled elsewhere" in get_loss_path(model)
    assert_close(losses[2], cross_entropy(model._orig_mod, make_batch(4, 9, seed=0)))


@pytest.mark.slow
def test_inductor_compiles_the_model_up_to_its_head():
    build = partial(PostProcessed, lambda z: 3 * (z / 3).tanh())
    assert_matches_plain_loss(build, make_batch(4, 9, seed=0), "fused", CompileConfig().apply)


def _check_parallel_training(options, build):
    def train(fused_loss):
        recipe = Recipe(
            build_sgd, max_grad_norm=0.5, switches=Switches(fused_loss=fused_loss), **options
        )
        with GraphCounter():
            return vars(train_model(build, recipe))

    fused = mock.patch.object(
        DeferredLogits, "derive", autospec=True, side_effect=DeferredLogits.derive
    )
    with (
        fused as derive,
        mock.patch.object(DeferredLogits, "get_value", side_effect=AssertionError),
    ):
        actual = train(True)
    assert_close(actual, train(False), rtol=1e-3, atol=1e-5)
    assert derive.called or (
        options.get("pipeline") and dist.get_rank() < dist.get_world_size() - 1
    )


PARALLELISMS = {
    "ddp": (2, DDP),
    "fsdp2": (2, FSDP2),
    "zero++": (2, make_zero_options(ranks_per_node=2)),
    "compiled ddp": (2, DDP | {"compile": CompileConfig()}),
    "compiled small buckets": (2, {"parallelism": DDPConfig(0), "compile": CompileConfig()}),
    "compiled fsdp2": (2, FSDP2 | {"compile": CompileConfig()}),
    **{name: MESHES[name] for name in ("tp", "cp", "gpipe", "fsdp2 tp")},
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "fsdp2" else pytest.mark.slow) for n in PARALLELISMS]
)
def test_parallel_training_equals_the_plain_loss(ranks, name):
    world_size, options = PARALLELISMS[name]
    ranks.run(world_size, _check_parallel_training, options, build_decoder)


def _check_rank_without_targets(options):
    def train(fused_loss):
        recipe = Recipe(build_sgd, switches=Switches(fused_loss=fused_loss), **options)
        step = apply_recipe(build_seeded(build_decoder), recipe)
        losses = [step((tokens, labels)).loss for _ in range(2)]
        assert (get_loss_path(step.model) == "fused") == fused_loss
        return losses, [gather_full_tensor(p) for p in step.model.parameters()]

    tokens, labels = make_batch(4, 9, seed=dist.get_rank())
    if dist.get_rank() == 1:
        labels.fill_(-100)
    assert_close(train(True), train(False), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [DDP, FSDP2], ids=["ddp", "fsdp2"])
def test_a_rank_without_targets_stays_in_step(ranks, options):
    ranks.run(2, _check_rank_without_targets, options)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_gpu_step_matches_the_plain_loss_and_does_not_synchronize(mode):
    def train(fused_loss):
        recipe = Recipe(
            build_sgd,
            precision=PrecisionConfig("bf16"),
            compile=CompileConfig(mode) if mode and fused_loss else None,
            switches=Switches(fused_loss=fused_loss),
        )
        step = apply_recipe(build_seeded(build_decoder), recipe, "cuda")
        batch = tuple(part.cuda() for part in make_batch(32, 64, seed=0))
        losses = [step(batch).loss for _ in range(4)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses.append(step(batch).loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert (get_loss_path(step.model) == "fused") == fused_loss
        return losses

    assert_close(train(True), train(False), rtol=0.02, atol=0)

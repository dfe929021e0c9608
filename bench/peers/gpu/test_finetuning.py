"""A LoRA step on Qwen2.5-0.5B's architecture, in which the second half of each sequence is scored.

All contenders have bf16 base weights and fp32 adapters on every linear layer. They clip gradients
and use AdamW. A step of `Trainer` is one iteration of its own loop.
"""

import tempfile
import threading
from functools import partial
from queue import SimpleQueue

import torch

from nexus.training.compilation import CompileConfig
from nexus.training.mixed_precision import PrecisionConfig
from nexus.training.optimizers import AdamW
from nexus.training.optimizers.config import OptimizerConfig
from nexus.training.recipe import Recipe, apply_recipe
from peers.gpu.cases import Case, Row
from peers.gpu.models import TRAINING_TOLERANCES, start_training
from peers.gpu.processes import Contender

LR = 2e-4
FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
QWEN = dict(zip(FIELDS, (24, 896, 4864, 14), strict=True), vocab_size=151_936)
TINY = dict(zip(FIELDS, (2, 32, 64, 4), strict=True), vocab_size=4096)  # enough for the fused loss


def create_nexus_step(model, batch, device, **options):
    optimizer = OptimizerConfig(partial(AdamW, lr=LR, weight_decay=0.0))
    recipe = Recipe(optimizer, precision=PrecisionConfig("bf16"), max_grad_norm=1.0, **options)
    step = apply_recipe(model, recipe)
    batch = {
        name: tensor.pin_memory() if device.type == "cuda" else tensor
        for name, tensor in batch.items()
    }
    return lambda: step({k: v.to(device, non_blocking=True) for k, v in batch.items()}).loss


def create_trainer_step(model, batch, device, **options):
    from transformers import Trainer, TrainingArguments

    requests, losses = SimpleQueue(), SimpleQueue()

    class SteppedTrainer(Trainer):
        def training_step(self, *args, **kwargs):
            requests.get()
            losses.put(loss := super().training_step(*args, **kwargs))
            return loss

    def train():
        try:
            trainer.train()
            losses.put(RuntimeError("Trainer reached the end of its data"))
        except Exception as error:
            losses.put(error)

    def run_step():
        requests.put(None)
        if isinstance(loss := losses.get(), Exception):
            raise loss
        return loss

    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    arguments = TrainingArguments(
        tempfile.gettempdir(),  # nothing is saved
        per_device_train_batch_size=len(rows),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=device.type == "cpu",
        logging_strategy="no",
        logging_nan_inf_filter=False,  # it synchronizes in every step
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = SteppedTrainer(model, arguments, train_dataset=1000 * rows)
    threading.Thread(target=train, daemon=True).start()
    return run_step


def build_workload(sizes, batch_shape, create_step, options, device, **overrides):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, Qwen2Config

    config = Qwen2Config(
        **sizes | overrides, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(model, lora).train()
    tokens = torch.randint(config.vocab_size, batch_shape)
    labels = tokens.masked_fill(torch.arange(batch_shape[1]) < batch_shape[1] // 2, -100)
    batch = {"input_ids": tokens, "labels": labels}
    return start_training(create_step(model, batch, device, **options))


def test_lora(run_part, is_tiny):
    sizes, batch_shape = (TINY, (2, 16)) if is_tiny else (QWEN, (8, 1024))

    def create_contender(create_step, package=None, needs_cuda=False, **options):
        build = partial(build_workload, sizes, batch_shape, create_step, options)
        precompile = partial(build, num_hidden_layers=2) if "compile" in options else None
        return Contender(build, package, needs_cuda, precompile)

    contenders = {
        "`Trainer`": create_contender(create_trainer_step, "transformers"),
        "Nexus": create_contender(create_nexus_step, compile=CompileConfig(per_block=True)),
        "`Trainer` with Liger": create_contender(
            create_trainer_step, "liger-kernel", needs_cuda=True, use_liger_kernel=True
        ),
        "eager Nexus": create_contender(create_nexus_step),
    }
    peers = ("`Trainer`", "`Trainer` with Liger")
    rows = [
        Row("LoRA step, compiled blocks", "Nexus", peers[:1], at_least=2),
        Row("LoRA step, compiled blocks", "Nexus", peers[1:], at_least=1.3),
        Row("Memory of a LoRA step", "Nexus", peers, metric="peak_bytes"),
        Row("LoRA step, eager", "eager Nexus", peers),
    ]
    size = f"Qwen2.5-0.5B, {batch_shape[0]} x {batch_shape[1]:,} tokens"
    run_part(Case(size, contenders, "`Trainer`", TRAINING_TOLERANCES, rows, gigabytes=45))

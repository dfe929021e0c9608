"""Workloads that are built from model and data plug-ins."""

import textwrap
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from nexus.training import Recipe, apply_recipe
from nexus_bench.errors import InputError
from nexus_bench.harness.estimation.trace import estimate_job
from nexus_bench.harness.job import Job
from nexus_bench.harness.worker import measure_job
from nexus_bench.harness.workload import Workload
from nexus_bench.workloads.data.batching import Batcher
from nexus_bench.workloads.data.plugin_dataset import PluginExamples
from tests.support.data_samples import load_settings, prepare_workload, read_all_examples

HEADER = """
import random, types
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

def model(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))

def rows(split, count=11):
    start = 0 if split == "train" else 100
    return [list(range(start + n, start + n + 5 + n % 3)) for n in range(count)]
"""
PLUGIN_SETTINGS = {
    "data": "mine.py:data",
    "model": "mine.py:model",
    "batch_size": 4,
    "device": "cpu",
}


def write_plugin(directory, code):
    (directory / "mine.py").write_text(HEADER + textwrap.dedent(code))


def write_data_plugin(directory, expression, extra_code=""):
    write_plugin(directory, f"def data(split):\n    return {expression}\n{extra_code}")


def compute_initial_score(**settings):
    workload = Workload.of(**PLUGIN_SETTINGS | settings)
    model, recipe = workload.model(), Recipe(lambda m: torch.optim.SGD(m.parameters()))
    return model, workload.score(apply_recipe(model, recipe, objective=workload.objective))


@pytest.mark.parametrize(
    "example",
    [
        "(torch.tensor(r[:-1]), torch.tensor(r[1:]))",
        "[np.array(r[:-1], np.uint16), np.array(r[1:], np.uint8)]",
        "(r[:-1], r[1:])",
        "{'input_ids': r}",
        "{'input_ids': r, 'labels': r, 'source': 'web'}",
        "{'input_ids': r + [0], 'attention_mask': [1] * len(r) + [0]}",
        "{'input_ids': r[:-1], 'labels': r[1:]}",
        "{'x': r[:-1], 'y': r[1:]}",
    ],
)
@pytest.mark.parametrize("step", ["nexus", "mine.py:step"])
def test_every_example_format_scores_the_next_token(tmp_path, example, step):
    write_data_plugin(tmp_path, f"[{example} for r in rows(split)]", "def step(m, o, b): pass")
    model, score = compute_initial_score(step=step)
    rows = [torch.arange(100 + n, 105 + n + n % 3) for n in range(11)]
    inputs, targets = torch.cat([r[:-1] for r in rows]), torch.cat([r[1:] for r in rows])
    assert model[0].num_embeddings == 116
    assert score == pytest.approx(F.cross_entropy(model(inputs), targets).item())


def test_model_receives_keyword_inputs_and_may_return_an_object_with_logits(tmp_path):
    model_code = """
class Net(nn.Linear):
    def __init__(self, vocab_size, seq_len):
        super().__init__(seq_len, vocab_size)
    def forward(self, image, gain):
        return types.SimpleNamespace(logits=super().forward(image * gain[:, None]))
"""
    example = "{'image': torch.ones(3), 'gain': float(r[0]), 'label': r[0] % 4}"
    write_data_plugin(tmp_path, f"[{example} for r in rows(split)]", model_code)
    model, score = compute_initial_score(model="mine.py:Net", seq_len=3, task="classify")
    gains = torch.arange(100, 111)
    logits = model(torch.ones(11, 3), gains).logits
    assert logits.shape == (11, 4)
    assert score == pytest.approx(F.cross_entropy(logits, gains % 4).item())


def test_custom_loss_receives_the_dataset_dicts(tmp_path):
    loss = "def loss(model, batch): return batch['height'].mean() + 0 * model[1].bias.sum()"
    write_data_plugin(tmp_path, "[{'height': float(r[0]), 'name': 'a'} for r in rows(split)]", loss)
    assert compute_initial_score(loss="mine.py:loss")[1] == pytest.approx(105)

    workload = Workload.of(**PLUGIN_SETTINGS, loss="mine.py:loss")
    examples = prepare_workload(
        tmp_path, **PLUGIN_SETTINGS, loss="mine.py:loss"
    ).corpus.load_examples("validation", 1)
    ranks = [Batcher(2, 1, rank, 2, torch.device("cpu")) for rank in range(2)]
    counts = [
        [workload.objective.count(b) for b in r.shard_validation_batches(examples, 99)]
        for r in ranks
    ]
    assert counts == [[1] * 6, [1] * 5 + [0]]


AUGMENTED_DATASET = """
class data:
    def __init__(self, split):
        self.base = torch.randn(12)
    def __len__(self):
        return 12
    def __getitem__(self, row):
        return self.base[row] + torch.randn(2) + np.random.rand() + random.random(), row % 3

def net():
    return nn.Linear(2, 3)
"""


def test_augmentation_is_the_same_with_any_loader_and_after_a_seek(tmp_path):
    write_plugin(tmp_path, AUGMENTED_DATASET)
    settings = PLUGIN_SETTINGS | {"model": "mine.py:net"}
    inline = Workload.of(**settings).batches
    state = torch.get_rng_state()
    expected = [next(inline) for _ in range(8)]
    assert torch.equal(torch.get_rng_state(), state), "data loading advanced the dropout RNG"
    assert len({x[0].item() for ((inputs, _),) in expected for x in inputs}) == 32

    for persistent in (True, False):
        loader = {"workers": 2, "persistent_workers": persistent, "prefetch": 3}
        batches = Workload.of(**settings, loader=loader).batches
        assert_close([next(batches) for _ in range(5)], expected[:5], rtol=0, atol=0)
        assert (batches.period, inline.period) == (3, 1)
        assert batches.state_dict() == {"batches": 5}
        batches.load_state_dict({"batches": 4})
        assert_close([next(batches) for _ in range(4)], expected[4:], rtol=0, atol=0)


def test_dataset_is_excluded_from_peak_memory(tmp_path):
    def measure_memory(examples):
        directory = tmp_path / str(examples)
        directory.mkdir()
        tokens = f"torch.randint(9, ({examples}, 8))"
        write_data_plugin(directory, f"TensorDataset({tokens}, {tokens})")
        job, corpus = (
            Job("memory", load_settings(directory, **PLUGIN_SETTINGS)),
            prepare_workload(directory, **PLUGIN_SETTINGS).corpus,
        )
        return measure_job(job, corpus, lambda fraction: None).memory, estimate_job(
            job, corpus, lambda fraction: None
        ).memory

    (small, _), (large, traced) = measure_memory(10), measure_memory(300)
    assert small.peak_bytes == large.peak_bytes
    assert traced.param_bytes == large.param_bytes


def test_digests_change_with_the_files_that_plugins_read(tmp_path):
    model_code = "def net(): m = model(300); m[1].bias.data += int(open('bias').read()); return m"
    pairs = "[(r, r) for r in rows(split, int(open('count').read()))]"
    write_data_plugin(tmp_path, pairs, model_code)
    workloads = []
    for count, bias in ((9, 0), (9, 0), (8, 0), (8, 1)):
        (tmp_path / "count").write_text(str(count))
        (tmp_path / "bias").write_text(str(bias))
        workloads.append(prepare_workload(tmp_path, **PLUGIN_SETTINGS | {"model": "mine.py:net"}))
    assert [p.corpus.digest == workloads[0].corpus.digest for p in workloads] == [
        True,
        True,
        False,
        False,
    ]
    assert [p.model_digest == workloads[0].model_digest for p in workloads] == [
        True,
        True,
        True,
        False,
    ]
    assert (workloads[0].tokens_per_example, workloads[0].parameter_count) == (7, 2 * 300 * 8 + 300)


def test_tuning_split_partitions_the_training_examples(tmp_path):
    write_data_plugin(
        tmp_path, "[([n], [n]) for n in range(*((205,) if split == 'train' else (300, 305)))]"
    )
    train, tuning = prepare_workload(tmp_path, **PLUGIN_SETTINGS).corpus.split_for_tuning(1)
    trained, scored = (
        e.get_batch(torch.arange(len(e)).numpy())[0].ravel() for e in (train, tuning)
    )
    assert sorted([*trained, *scored]) == list(range(205))
    assert len(scored) == 17
    assert scored.min() < 20 < 185 < scored.max()


def test_validation_that_overlaps_training_is_reported(tmp_path):
    write_data_plugin(tmp_path, "[(r, r) for r in rows('train', 11 if split == 'train' else 3)]")
    prepared = prepare_workload(tmp_path, **PLUGIN_SETTINGS)
    assert "3 of 3 examples" in prepared.notes[0]
    assert read_all_examples(prepared.corpus, "validation", 1)[1][0].tolist() == [
        0,
        1,
        2,
        3,
        4,
        -100,
        -100,
    ]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError.*\(at mine.py:\d+\)"),
        ("None", "returned None. It must return a dataset"),
        ("iter(rows(split))", "returned a value of type list_iterator"),
        ("torch.utils.data.DataLoader(rows(split))", "returned a value of type DataLoader"),
        ("torch.ones(9, 4), torch.ones(9)", r"such as TensorDataset\(inputs, targets\)"),
        ("[]", 'returned no example for split="train"'),
        ("['a', 'b']", "Tokenize text"),
        ("[(r, r, r) for r in rows(split)]", r"neither \(input, target\) pairs nor dicts.*`loss`"),
        ("[{'a': r} for r in rows(split)]", "dicts with the keys a"),
        ("[{split: r} for r in rows(split)]", "differ in their keys"),
        ("[(r, 0.5) for r in rows(split)]", "targets that are not integers"),
        ("[(r, -1) for r in rows(split)]", "contains -1"),
        ("[(torch.ones(len(r)), 0) for r in rows(split)]", "do not stack into a batch"),
        (
            "[(r, r) for r in rows(split, 3)]",
            "too short for one batch of 4: it trains on 3 examples",
        ),
        ("[([300], r[:1]) for r in rows(split)]", "token 300, outside the vocabulary"),
    ],
)
def test_invalid_dataset_raises_an_input_error(tmp_path, returned, message):
    write_data_plugin(tmp_path, returned)
    with pytest.raises(InputError, match=f'data "mine.py:data" .*{message}'):
        prepare_workload(tmp_path, **PLUGIN_SETTINGS | {"model": "gpt-tiny"})


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("'net'", "returned a value of type str. It must return a torch.nn.Module"),
        ("model(256).requires_grad_(False)", "no parameter to train"),
        ("model(100)", 'token 255, outside the vocabulary of model "mine.py:net", which has 100'),
    ],
)
def test_invalid_model_raises_an_input_error(tmp_path, returned, message):
    write_plugin(tmp_path, f"def net(): return {returned}")
    with pytest.raises(InputError, match=message):
        prepare_workload(tmp_path, model="mine.py:net", data="synthetic")


@pytest.mark.parametrize(
    "inputs",
    [
        torch.arange(144.0).view(9, 4, 2, 2).to(memory_format=torch.channels_last),
        torch.arange(36, dtype=torch.bfloat16).view(4, 9).T,
        torch.arange(37).unfold(0, 5, 4),
    ],
)
def test_tensor_dataset_gives_the_batch_of_a_data_loader(inputs):
    dataset = TensorDataset(inputs, torch.arange(9))
    plugin = SimpleNamespace(load=list, call=lambda **_: dataset, wrap_errors=nullcontext)
    examples = PluginExamples(SimpleNamespace(plugin=plugin, schema=None), "train", 4)
    rows = np.array([7, 1, 0, 2, 7])[::2]
    (expected,) = DataLoader(dataset, batch_sampler=[rows])
    actual = [torch.as_tensor(part) for part in examples.get_batch(rows)]
    assert_close(actual, expected, rtol=0, atol=0, check_stride=True)

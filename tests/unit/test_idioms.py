"""Which known slow way a line has, from its text, the library beneath it, and the loops around it."""

import pytest

from gpuflow.analysis.facts.idioms import SIGNS, idiom_of
from gpuflow.record.quoting import loops_around
from gpuflow.record.reader import SourceFrame

STEP_LOOPS = frozenset({("/project/train.py", "for x, y in data")})


def stack(line, *beneath, loops=()):
    """`beneath` are library functions as module.function, innermost first."""
    calls = (call.rpartition(".") for call in beneath)
    library = [SourceFrame(f"/lib/site-packages/{m.replace('.', '/')}.py", 1, f, "", False, None) for m, _, f in calls]
    return (*library, SourceFrame("/project/train.py", 9, "main", line, True, None, loops=loops))


KNOWN = {
    "data-parallel": stack(
        "out = model(x)", "torch.nn.parallel.replicate.replicate", "torch.nn.modules.module._call_impl"
    ),
    "new-iterator": stack("x = next(iter(loader))"),
    "waiting-by-call": stack("torch.cuda.synchronize()", "torch.cuda.synchronize"),
    "listing": stack("frames = sorted(os.listdir(folder))"),
    "table-rows": stack("for _, row in table.iterrows():", "pandas.core.series.__init__", "pandas.core.frame.iterrows"),
    "densifying": stack("x = matrix.toarray()[user]", "scipy.sparse._compressed.toarray"),
    "builtin-over-array": stack("right += sum(guesses == labels)"),
    "deep-copy": stack("best = deepcopy(model)", "copy._reconstruct", "copy.deepcopy"),
    "librarys-deep-copy": stack("agent.learn(9)", "copy.deepcopy", "agents.buffer.sample", "agents.base.learn"),
    "growing-array": stack("self.seen = torch.cat((self.seen, x))"),
    "searching": stack('rows = table[table["user"] == user]'),
    "parsing": stack("row = json.loads(text)", "json.decoder.decode", "json.loads"),
    "opening": stack("with h5py.File(path) as file:", "h5py._hl.files.__init__"),
    "unpacking": stack("shard = torch.load(path)", "torch.serialization.load"),
    "whole-recording": stack("wave, rate = sf.read(path)", "soundfile.read"),
    "arrow-rows": stack("row = rows[i]", "datasets.formatting.formatting.extract_row", "datasets.arrow_dataset.get"),
    "sparse-elements": stack("seen = matrix[user, item]", "scipy.sparse._index.__getitem__"),
    "metric-on-each-batch": stack(
        "auc(scores, y)", "torchmetrics.metric.forward", "torch.nn.modules.module._call_impl"
    ),
    "constructing": stack("mel = MelSpectrogram(rate)", "torchaudio.transforms._transforms.__init__"),
    "weighted-draws": stack("item = np.random.choice(items, p=weights)"),
    "whole-shuffle": stack("rows = np.random.choice(size, 64, replace=False)"),
    "recounting": stack("word = randrange(len(tokenizer))", "transformers.tokenization_utils.__len__"),
    "whole-copy": stack("window = self.series.copy()[start:end]"),
    "list-to-tensor": stack("states = torch.tensor(states)"),
    "loop-over-weights": stack(
        "slow.lerp_(fast, 0.01)", loops=("for slow, fast in zip(a.parameters(), b.parameters())",)
    ),
    "python-loop": stack("total += scores[row].sum()", loops=("for row in range(rows)", "for x, y in data")),
}


def test_each_idiom_is_recognised():
    assert {name: idiom_of(frames, STEP_LOOPS) for name, frames in KNOWN.items()} == {name: name for name in KNOWN}
    assert set(SIGNS) < set(KNOWN)


@pytest.mark.parametrize(
    "frames",
    [
        stack('angle = draw() if sys.argv[1] == "random" else 10'),
        stack("side = max(width, height)"),
        stack("loss = sum(losses.values())"),
        stack("both = torch.cat((left, right))"),
        stack("image = Image.open(path)", "PIL.Image.__init__"),
        stack("loss = criterion(out, y)", loops=("for x, y in data",)),
        stack("x = layer(x)", loops=("for layer in self.layers",)),
        stack("time.sleep(delay)", loops=("for url in urls",)),
        stack("ids = tokenizer(text)", "transformers.tokenization_utils_base.__call__", loops=("for text in texts",)),
    ],
    ids=lambda frames: frames[-1].source,
)
def test_a_line_that_only_looks_like_one_has_none(frames):
    assert idiom_of(frames, STEP_LOOPS) is None


def test_a_loop_is_not_blamed_while_the_training_loop_is_unknown():
    assert idiom_of(KNOWN["python-loop"]) is None


SCRIPT = """
def batches(rows):
    for start in rows:
        for column in columns:
            first = column
        second = start
        yield [cell for cell in second]
for epoch in range(3):
    if epoch:
        third = epoch
fourth = 0
"""


@pytest.mark.parametrize(
    ("line", "headers"),
    [
        ("first", ["for column in columns"]),
        ("second", []),
        ("yield", ["for cell in second"]),
        ("third", ["for epoch in range(3)"]),
        ("fourth", []),
    ],
)
def test_the_loops_around_a_line_are_those_of_its_function_that_do_not_yield(line, headers, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    number = next(n for n, text in enumerate(SCRIPT.split("\n"), 1) if text.lstrip().startswith(line))
    assert loops_around(str(script), number) == headers


@pytest.mark.parametrize(
    ("body", "can_be_vectorised"),
    [
        (["h = torch.tanh(inp(x[:, i]) + rec(h))"], False),
        (["out, (h, c) = cell(x[i], (h, c))"], False),
        (["gate = sigmoid(x[i] @ u + h @ w)", "mixed = gate * x[i]", "h = mixed.relu()"], False),
        (["h = h + update(h)"], False),
        (["returns = rewards[i] + discount * returns"], False),
        (["h = cell(", "    x[i], h", ")"], False),
        (["total = total + scores[i].sum() + offset"], True),
        (["total += scores[i].sum()"], True),
        (["found = torch.cat([found, boxes[i]])"], True),
        (["labels = labels.masked_fill(ids == i, -100)"], True),
        (["score = iou(boxes[i], target)", "if score > best:", "    best = score"], True),
        (["row = rows[i]", "row = row / row.sum()", "out[i] = row"], True),
        (["h = zeros(8)", "h = cell(x[i], h)"], True),
    ],
    ids=str,
)
@pytest.mark.parametrize("opening", [[], ["def forward(x):"]])
def test_a_loop_that_needs_its_last_turns_result_is_not_offered_for_vectorising(
    opening, body, can_be_vectorised, tmp_path
):
    indent = "    " * len(opening)
    loop = [f"{indent}for i in range(n):", *(f"{indent}    {line}" for line in body), f"{indent}done(h)"]
    (script := tmp_path / "train.py").write_text("\n".join([*opening, *loop, ""]))
    assert loops_around(str(script), len(opening) + 2) == ["for i in range(n)"] * can_be_vectorised

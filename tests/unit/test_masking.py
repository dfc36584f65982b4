"""Secrets are hidden, and what surrounds them can still be read."""

import json
import random
import shlex
import string

import pytest

from gpuflow.record import masking, schema
from gpuflow.record.masking import mask_code, mask_command, mask_text
from gpuflow.record.quoting import source_line
from gpuflow.record.writer import Writer

HEX, MIXED = "0123456789abcdef" * 2 + "01234567", "Zq8Lm3Vx7Tb1Nc5Rw9Ky2Hd6"


@pytest.fixture(autouse=True)
def nothing_hidden_yet(monkeypatch):
    monkeypatch.setattr(masking, "_hidden", set())
    monkeypatch.setattr("sys.argv", ["train.py"])
    masking._learn_from_this_process.cache_clear()


@pytest.mark.parametrize(
    "line",
    [
        'login(token="SECRET")',
        "login('SECRET')",
        'ftp.login("me", "SECRET")',
        'password = r"SECRET"',
        'password = """SECRET"""',
        'self.api_key: str | None = "SECRET"',
        'os.environ["WANDB_API_KEY"] = "SECRET"',
        'os.environ.setdefault("HF_TOKEN", "SECRET")',
        'token = os.getenv("TOKEN", "SECRET")',
        'token = args.token or "SECRET"',
        'parser.add_argument("--db-password", type=str, default="SECRET")',
        'get(url, auth=("me", "SECRET"))',
        'client(aws_secret_access_key="it\\"s SECRET")',
        'config = {"apiKey": "SECRET", "lr": 1}',
        'headers = {"Authorization": "Basic SECRET"}',
        'connect("postgresql://me:p@SECRET@db/x")',
        'connect("host=db password=SECRET")',
        'connect("Server=db;Pwd=SECRET;")',
        'os.system("tool --token SECRET")',
        'subprocess.run(["tool", "--token", "SECRET"], check=True)',
        'server.login(SENDER, "SECRET")',
        'user, password = "alice", "SECRET"',
        'values.HF_TOKEN_READ = "SECRET"',
        'dbpassword2 = SecretStr("SECRET")',
        'os.system("curl -u alice:SECRET https://host")',
        "get_ipython().run_line_magic('env', 'DB_PASSWORD SECRET')",
        'connect("postgresql://alice:a/SECRET@db/x")',
        'run(["curl", "-u", "carol:SECRET", url])',
        'connect(password="first" if mode == "local" else "SECRET", port=1)',
        'connect(api_keys=["first", "SECRET"])',
        'config = {"passwords": ("first", "SECRET"), "lr": 1}',
        'os.system("sshpass -p SECRET scp model.pt host:")',
        "load()  # password: SECRET",
        'password = "SECRET and the rest of a line that was cut',
    ],
)
def test_a_named_secret_is_hidden_in_code_and_in_a_traceback(line):
    assert "SECRET" not in mask_code(line) + mask_text(f'File "train.py", line 3\n    {line}\nValueError')
    assert mask_code(line)[:5] == line[:5]


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ('wandb.login(key="{}")', HEX),
        ('    "{}",', HEX),
        ('Client("{}")', MIXED),
        ('get("https://bucket/x?X-Amz-Signature={}&a=1")', HEX),
        ('post("https://hooks.slack.com/services/{}")', "T0/B0/abc"),
        ('use("{}")', "hf_" + "a" * 34),
        ('use("{}")', "eyJhbGciOiJI.eyJzdWIiOiIx.c2ln"),
        ('use("-----BEGIN PRIVATE KEY-----\\n{}")', "abc/def"),
    ],
)
def test_a_secret_is_known_by_its_shape(text, secret):
    assert secret not in mask_code(text.format(secret)) + mask_text(text.format(secret))


@pytest.mark.parametrize(
    "line",
    [
        "token = tokens[index]",
        "batch = sorted(batch, key=lambda row: row['length'])",
        'tokenizer.pad_token = "[PAD]"',
        'image = read(file, key="image")',
        "login(token=args.token)",
        'login(token=config["hub"]["write"] if mode == "upload" else None, name="alice")',
        'generate(tokens=["hello", "world"], image_token_id=151655, steps_per_pass=1000, pin=True)',
        'os.system("mkdir -p logs/first && ls")',
        'print("token:", token.item(), "loss:", loss.item())',
        'print(f"ms per token: {time.item()}")',
        'if token == "<eos>":',
        'for name in ("token", "label"):',
        "run()  # second pass: recompute the logits",
        'get("http://host:8080/users/@me")',
        'token = os.environ["HF_TOKEN"]',
        'token = os.getenv("HF_TOKEN")',
        'key = f"layer{index}"',
        'model = load("google/vit-base-patch16-224", max_tokens=5)',
        'open("/data/ILSVRC2012/train/n01440764/n01440764_10026.JPEG")',
    ],
)
def test_ordinary_code_is_kept(line):
    assert mask_code(line) == line


@pytest.mark.parametrize(
    "text",
    ["KeyError: 'label'", "Unexpected key: 'fc.weight'", f"/data/{HEX}.jpg", "in the forward pass: shapes differ"],
)
def test_ordinary_messages_are_kept(text):
    assert mask_text(text) == text


def test_a_value_from_the_environment_or_the_command_line_is_hidden_without_its_name(monkeypatch):
    monkeypatch.setenv("SERVICE_PASSWORD", "correct horse")
    monkeypatch.setenv("SPLIT_KEY", "validation")
    monkeypatch.setattr("sys.argv", ["train.py", "--token=batterystaple"])
    assert mask_text("refused correct horse, batterystaple in validation") == "refused ***, *** in validation"


def test_a_password_may_be_a_number():
    assert mask_code("connect(passwd=73915009, port=3306)") == 'connect(passwd="***", port=3306)'


def test_no_id_of_an_aws_key_passes_for_a_word():
    draw = random.Random(0)
    keys = ["AKIA" + "".join(draw.choices(string.ascii_uppercase + "234567", k=16)) for _ in range(400)]
    assert set(mask_command(keys)) == {"***"}


def test_a_long_line_is_masked_before_it_is_cut(tmp_path):
    (tmp_path / "a.py").write_text(f'call({"1, " * 55}"postgresql://me:{"SECRET" * 9}@db")')
    assert "SECRET" not in source_line(str(tmp_path / "a.py"), 1)


def test_every_field_of_an_event_is_masked(tmp_path):
    writer = Writer(str(tmp_path))
    writer.event("anything", nested=[{"url": "s3://me:SECRET@bucket"}], count=3)
    writer.flush()
    stored = json.loads((tmp_path / schema.EVENTS).read_text())
    assert (stored["nested"], stored["count"]) == ([{"url": "s3://me:***@bucket"}], 3)


@pytest.mark.parametrize(
    "command",
    [
        "wandb login hunter",
        "train.py --hftoken hunter",
        "train.py --opts WANDB.API_KEY hunter LR 0.1",
        "train.py --db-password=hunter",
        "train.py +logger.wandb.api_key=hunter",
        "train.py 'db.password=a hunter&b'",
        "train.py --key hunter",
        "train.py --api-keys hunter",
        "train.py --passwords hunter",
        "train.py --hf_tokens hunter",
        """train.py --config '{"apiKey": "hunter", "lr": 1}'""",
        "train.py --db 'host=db password=hunter'",
        "train.py --header 'Authorization: Bearer hunter'",
        "train.py --data s3://me:hunter@bucket/a",
        "train.py --data https://hunter@host/a",
        "train.py --data 'https://host/a?code=hunter'",
        "env HF_TOKEN=hunter python train.py",
        "bash -c 'export DB_PASS=hunter; python train.py'",
        """bash -lc "python train.py 'password=x&hunter'" """,
        "bash -c 'curl -u me:hunter https://host && python train.py'",
        "sshpass -p hunter ssh host",
        "mysql -phunter2",
        "train.py --creds me:hunter",
        "train.py hunter --note 'it is hunter' --password hunter",
    ],
)
def test_even_a_plain_word_is_hidden_where_a_secret_goes(command):
    masked = mask_command(words := shlex.split(command))
    assert "hunter" not in " ".join(masked)
    assert (masked[0], len(masked)) == (words[0], len(words))


@pytest.mark.parametrize(
    "alphabet",
    [
        string.ascii_letters + string.digits,
        "0123456789abcdef",
        string.ascii_uppercase + "234567",
        string.printable[:62] + "+/-_",
    ],
)
def test_a_random_value_is_hidden_with_no_name_and_in_any_place(alphabet):
    draw = random.Random(0)
    for _ in range(200):
        key = "k" + "".join(draw.choices(alphabet, k=draw.randrange(24, 60)))
        for mask in (
            lambda key: " ".join(mask_command(["tool", key])),
            lambda key: " ".join(mask_command(["sh", "-c", f"tool --x={key} && true"])),
            lambda key: mask_text(f"Could not override 'x={key}'."),
            lambda key: mask_text(f"401 for url: https://host/v1/{key}/runs"),
            lambda key: mask_code(f"Client('{key}')"),
        ):
            masking._hidden.clear()
            assert key not in mask(key)


@pytest.mark.parametrize(
    "command",
    [
        "train.py --text_key caption --experts_per_token 2 --max_token 4096 --eos_token '</s>' --use_auth_token True",
        "train.py --lr 3e-4 --betas 0.9,0.999 --size 224x224 -a resnet50 -p 10 --seed 20240101 --amp bf16",
        "train.py --model meta-llama/Llama-3.1-8B-Instruct --arch ResNet50 --base openai/clip-vit-base-patch32",
        "train.py model=seq2seq +trainer.max_epochs=3 'data.splits=[train,val]' --out runs/exp_01/model.ckpt",
        "bash -c 'mkdir -p logs && python train.py hydra.run.dir=outputs/${now:%Y-%m-%d}'",
        "torchrun --nproc-per-node 8 --rdzv-endpoint 10.0.0.1:29500 -m pkg.train --data s3://bucket/imagenet/train",
        "python -u train.py --prompt 'a photo of a cat' --tokenizer gpt2 --hf_token '$HF_TOKEN' --name résumé",
        "bash -c 'cd work && CUDA_VISIBLE_DEVICES=0,1 python train.py --epochs 3 > log.txt 2>&1'",
    ],
)
def test_an_ordinary_command_is_kept(command):
    assert mask_command(words := shlex.split(command)) == words


def test_an_existing_path_is_kept_whatever_its_name(tmp_path):
    (tmp_path / MIXED).mkdir()
    command = ["train.py", "--token", str(tmp_path / MIXED), f"out={tmp_path / MIXED}/new"]
    assert mask_command(command) == command


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.15 GiB of which 1.5 MiB is "
        "free. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "mat1 and mat2 shapes cannot be multiplied (64x128 and 256x10)",
        "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Function 'ConvolutionBackward0' returned nan values in its 0th output.",
        "DataLoader worker (pid 1234567) is killed by signal: Killed.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 40000000000000 bytes.",
        "'BatchNorm2d' object has no attribute '_c10d'; see https://pytorch.org/docs/stable/notes/cuda.html#usage",
    ],
)
def test_the_errors_of_training_can_still_be_read(text):
    assert mask_text(text) == text


def test_what_a_file_names_is_hidden_in_its_other_lines_and_in_messages(tmp_path):
    (tmp_path / "a.py").write_text('connect("me", "opensesame")\npassword = "opensesame"\n')
    assert source_line(str(tmp_path / "a.py"), 1) == 'connect("me", "***")'
    assert mask_text("opensesame was refused") == "*** was refused"


def test_the_job_hides_what_the_launcher_hid_without_being_told_it(monkeypatch):
    mask_command(["sh", "-c", "tool login opensesame && python train.py"])
    monkeypatch.setenv("GPUFLOW_HIDDEN", told := masking.fingerprints())
    masking._hidden.clear()
    assert (mask_text("opensesame was refused"), "opensesame" in told) == ("*** was refused", False)


@pytest.mark.parametrize(
    ("value", "is_kept"), [("hit@10", True), ("NDCG@k", True), ("admin@123", False), ("pass@123", False)]
)
def test_a_metrics_name_is_told_from_a_password_of_the_same_shape(value, is_kept):
    assert (value in mask_code(f'results["{value}"] = 1')) == is_kept

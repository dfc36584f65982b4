"""Secrets are hidden, and what surrounds them can still be read."""

import json

import pytest

from gpuflow.record import masking, schema
from gpuflow.record.masking import mask_code, mask_text
from gpuflow.record.writer import Writer, source_line

HEX, MIXED = "0123456789abcdef" * 2 + "01234567", "Zq8Lm3Vx7Tb1Nc5Rw9Ky2Hd6"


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
    masking._known_secrets.cache_clear()
    assert mask_text("refused correct horse, batterystaple in validation") == "refused ***, *** in validation"
    masking._known_secrets.cache_clear()


def test_a_long_line_is_masked_before_it_is_cut(tmp_path):
    (tmp_path / "a.py").write_text(f'call({"1, " * 55}"postgresql://me:{"SECRET" * 9}@db")')
    assert "SECRET" not in source_line(str(tmp_path / "a.py"), 1)


def test_every_field_of_an_event_is_masked(tmp_path):
    writer = Writer(str(tmp_path))
    writer.event("anything", nested=[{"url": "s3://me:SECRET@bucket"}], count=3)
    writer.flush()
    stored = json.loads((tmp_path / schema.EVENTS).read_text())
    assert (stored["nested"], stored["count"]) == ([{"url": "s3://me:***@bucket"}], 3)

"""Against moto's S3 server on loopback, with made-up credentials."""

import io
import threading

import boto3
import pytest
import s3fs
import torch
from moto.server import DomainDispatcherApplication, create_backend_app
from safetensors.torch import save
from werkzeug.serving import make_server

import specstop
from tests.support.planted import V, squared_singular_values

KEY, SECRET = "AKIDUMMYDUMMYDUMMY", "dummy-secret-dummy-secret"
W = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def bucket(monkeypatch):
    app, served = DomainDispatcherApplication(create_backend_app), []

    def counting(environ, start_response):
        body = b"".join(app(environ, start_response))
        served.append((environ["PATH_INFO"], environ["QUERY_STRING"], len(body)))
        return [body]

    server = make_server("127.0.0.1", 0, counting, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    for name, value in {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MOTO_S3_DEFAULT_MAX_KEYS": "3",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.Session().client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="runs")
    yield (lambda key, data: client.put_object(Bucket="runs", Key=key, Body=data)), served
    server.shutdown()


def torch_bytes(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "encode"),
    [("a/checkpoint-{}/model.safetensors", save), ("b/epoch_{}.pt", torch_bytes)],
)
def test_only_the_index_and_the_matrix_are_fetched_over_several_pages(name, encode, bucket):
    put, served = bucket
    for n in range(1, 9):
        put(name.format(n), encode({"big": torch.zeros(500, 500), V: n * W}))
    served.clear()
    result = specstop.scan(f"s3://runs/{name[0]}/")
    assert [row.position for row in result] == list(range(1, 9))
    assert result[2].eigenvalues == pytest.approx(squared_singular_values(3 * W), abs=1e-8)
    assert sum("continuation-token" in query for _, query, _ in served) >= 2
    fetched = sum(size for path, _, size in served if path.startswith("/runs/"))
    assert 8 * W.nbytes < fetched < 8 * (W.nbytes + 2000)


def test_credentials_appear_nowhere(bucket, command, tmp_path):
    put, _ = bucket
    for n in (1, 2):
        put(f"c/epoch_{n}.pt", torch_bytes({V: n * W}))
    put("c/metrics.csv", b"epoch,val_loss\n1,2\n2,1\n")
    files = tmp_path / "report.html", tmp_path / "log.jsonl"
    texts = [
        command("report", "s3://runs/c", "-o", files[0], "--log", files[1], "--json").output,
        command("scan", "s3://runs/absent", status=2).output,
        command("scan", f"s3://{KEY}:{SECRET}@runs/c", status=2).output,
        *(file.read_text() for file in files),
    ]
    assert "val_loss" in texts[0] and "does not exist" in texts[1]
    assert not any(secret in text for secret in (KEY, SECRET) for text in texts)

"""Loads into an empty cache. Preheat hashes every block and keeps it; from a hub it also checks
each file's SHA-256. The peers check nothing."""

from benchmarks import checkpoints, runners
from benchmarks.harness import case, loopback_only, speedup
from benchmarks.limit import limit
from benchmarks.runners import REPO
from tests.support.servers import Bucket, Minio
from tests.support.xet import XetHub


def from_nginx(bench, checkpoint, **options):
    with runners.nginx_hub(bench, **options) as hub:
        hub.add(REPO, checkpoint.folder)
        ours = runners.preheat_load(f"hf://{REPO}", checkpoint.checksums)
        return bench.race(ours, runners.huggingface_hub(checkpoint), env=hub.env)


def against_xet(bench, **options):
    checkpoint = checkpoints.dense(bench)
    with runners.nginx_hub(bench, XetHub, **options) as hub:
        hub.add(REPO, checkpoint.folder)
        ours = runners.preheat_load(f"hf://{REPO}", checkpoint.checksums)
        return bench.race(ours, *runners.hf_xet(hub, checkpoint), env=hub.env)


def from_minio(bench, checkpoint):
    """Preheat's timing, Run:ai's and the limit's."""
    with bench.scratch() as folder, Minio(folder) as server:
        url = Bucket(server, "bench").put(checkpoint.folder, "model")
        signed = {
            shard: server.client.generate_presigned_url(
                "get_object", {"Bucket": "bench", "Key": f"model/{shard.name}"}, 24 * 3600
            )
            for shard in checkpoint.shards
        }
        peers = runners.runai(url, checkpoint)
        ours = runners.preheat_load(url, checkpoint.checksums)
        ours, *others = bench.race(ours, *peers, *limit(signed), env=server.env)
        return ours, others[: len(peers)], others[len(peers) :]


@case
def minio(bench):
    """From MinIO, against Run:ai Model Streamer and against the limit."""
    ours, peers, limits = from_minio(bench, checkpoints.dense(bench))
    yield speedup("MinIO, empty cache", ours, *peers, at_least=2, aim=2.5, headline=True)
    yield speedup("MinIO, against the peer's default setting", ours, peers[0])
    yield speedup("MinIO, share of the limit", ours, *limits, at_least=0.7)


@case
def minio_many(bench):
    """20,000 small tensors from MinIO."""
    ours, peers, limits = from_minio(bench, checkpoints.many_small(bench))
    yield speedup("MinIO, 20,000 tensors", ours, *peers, at_least=1.5)
    yield speedup("MinIO, 20,000 tensors, share of the limit", ours, *limits)


@case
def hub(bench):
    """From nginx as the hub, against snapshot_download and safetensors."""
    timings = from_nginx(bench, checkpoints.dense(bench))
    yield speedup("Hub, empty cache", *timings, at_least=2.5)


@case
def hub_capped(bench):
    """The same at 50 MB/s a connection."""
    timings = from_nginx(bench, checkpoints.dense(bench), limit_rate=50e6)
    yield speedup("Hub at 50 MB/s a connection", *timings, at_least=4, aim=6)


@case
def hub_tls(bench):
    """The same at full speed, over TLS."""
    yield speedup("Hub over TLS", *from_nginx(bench, checkpoints.dense(bench), tls=True))


@case
def hub_latency(bench):
    """The same with 30 ms before each reply: few tensors, and 20,000."""
    timings = from_nginx(bench, checkpoints.dense(bench), latency=0.030)
    yield speedup("Hub at 30 ms a request", *timings, at_least=2)
    timings = from_nginx(bench, checkpoints.many_small(bench), latency=0.030)
    yield speedup("Hub at 30 ms a request, 20,000 tensors", *timings)


@case
@loopback_only
def hub_xet(bench):
    """From nginx as the hub, against snapshot_download with hf_xet, and safetensors."""
    yield speedup("Hub with Xet", *against_xet(bench), at_least=1.5, headline=True)


@case
@loopback_only
def hub_xet_capped(bench):
    """The same at 50 MB/s a connection."""
    timings = against_xet(bench, limit_rate=50e6)
    yield speedup("Hub with Xet, 50 MB/s a connection", *timings, at_least=1.5, headline=True)


@case
def hub_large(bench):
    """A 10 GB model from nginx as the hub. It needs 20 GB of disk."""
    yield speedup("Hub, 10 GB", *from_nginx(bench, checkpoints.dense(bench, 10)))

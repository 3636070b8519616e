"""The model and the token estimate in a strand's budget report."""

from tests.support.model import build_stalled_reply, build_text_reply
from tests.support.server import wait_until


def test_used_tokens_follow_the_providers_count(server, model):
    strand = server.create_strand()
    path = f"/strands/{strand}/budget"
    report = server.get(path)
    assert (report["provider"], report["model"]) == ("test", "scripted")
    assert report["used_tokens"] == round(report["estimate"]["total"] / 3)

    model.queue_replies(build_text_reply("ok", usage=(20_000, 1)), build_stalled_reply())
    server.send_and_wait(strand, "word " * 20_000)
    assert 20_000 <= server.get(path)["used_tokens"] < 20_200
    server.send(strand, "again")
    wait_until(lambda: model.open_stream_count)
    assert 20_000 <= server.get(path)["used_tokens"] < 20_200
    server.post(f"/strands/{strand}/stop")

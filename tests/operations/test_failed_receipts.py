"""The receipts of failed turns: their list, their count and their incident."""

from tests.support.model import build_error_reply, build_stalled_reply


def test_failed_receipts_are_counted_by_strand_and_listed_with_their_cause(server, model):
    first, second = sorted(server.create_strand() for _ in range(2))
    for strand, status in ((first, 400), (second, 400), (first, 422)):
        model.queue_replies(build_error_reply(status))
        server.send_and_wait(strand, "Question")

    response = server.http.get("/receipts/failed", params={"limit": 1})
    assert response.json() == [{"strand": first, "count": 2}]
    response = server.http.get(response.url.join(response.links["next"]["url"]))
    assert (response.json(), response.links) == ([{"strand": second, "count": 1}], {})

    older, newer = server.get("/receipts", strand=first)
    assert "scripted failure 400" in older["error"]
    assert server.get(f"/turns/{newer['turn']}")["error"] == newer["error"]
    assert "scripted failure 422" in newer["error"]


def test_a_stop_resolves_the_incident_only_if_no_failed_receipt_remains(shared):
    def stop_and_list_incident_statuses():
        shared.post(f"/strands/{strand}/stop")
        return [incident["status"] for incident in shared.get(f"/strands/{strand}/errors")]

    strand = shared.create_strand()
    shared.model.queue_replies(build_error_reply(400))
    failed = shared.send_and_wait(strand, "Question")
    shared.model.default = build_stalled_reply("Partial")
    shared.send(strand, "Unrelated")
    assert stop_and_list_incident_statuses() == ["active"]

    assert shared.post(f"/strands/{strand}/drive")["state"] == "started"
    assert stop_and_list_incident_statuses() == ["resolved"]
    assert shared.wait_for_receipt(failed)["state"] == "stopped"

"""Server states that several of the console's tests need."""

from santi_estate.integrity.store import Store
from santi_estate.records import timeline
from santi_estate.records.strands import STRANDS, save_strand
from tests.support.model import build_error_reply, build_shell_reply, build_text_reply
from tests.support.server import wait_until


def create_failed_strand(server, model, text="Doomed"):
    """Return a strand whose only message failed, and that message's send response."""
    strand = server.create_strand()
    model.queue_replies(build_error_reply(400))
    return strand, server.send_and_wait(strand, text)


def start_shell_call(server, model, command="sleep 60"):
    """Return a new strand and the id of its effect, once `command` is running."""
    strand = server.create_strand()
    model.queue_replies(build_shell_reply(command))
    server.send(strand, "Run it")

    def find_effect_id():
        effects = (each["effect"] for each in server.get("/effects", state="dispatching"))
        return next((each["id"] for each in effects if each["strand"] == strand), None)

    return strand, wait_until(find_effect_id, "the call to start")


def request_approvals(server, model, *commands):
    """Return the send response of a new strand whose `commands` wait for approval."""
    strand = server.create_strand()
    server.call_api("PATCH", f"/strands/{strand}", {"approvals": True})
    model.queue_replies(build_shell_reply(*commands))
    sent = server.send(strand, "Ask first")
    wait_until(lambda: server.get(f"/strands/{strand}")["strand"]["state"] == "waiting")
    return sent


def create_job(server, model, description, command):
    """Return the job that an agent started."""
    strand = server.create_strand()
    create = f"santi job create '{description}' '{command}' --timeout-seconds 90"
    model.queue_replies(build_shell_reply(create), build_text_reply("Started"))
    server.send_and_wait(strand, "Start a job")
    return next(job for job in server.get("/jobs", all=True) if job["origin"]["strand"] == strand)


def write_estate(server, ceremony, *arguments):
    """Run `ceremony` while the server is stopped."""
    server.stop()
    with Store(server.home / "runtime" / "db") as store:
        store.write(ceremony, *arguments)
    server.start()


def append_replies(txn, strand_id, count):
    """Append the replies `n1` to `n{count}`."""
    strand = STRANDS.require(txn, strand_id)
    for number in range(1, count + 1):
        message = timeline.build_soul_message(txn, strand.soul, f"n{number}", "fixed")
        timeline.append_entry(txn, strand, "", message)
    strand.seen = count
    save_strand(txn, strand)

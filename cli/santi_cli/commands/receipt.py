"""`santi receipt`."""

import click

from santi_cli.framework import Session, define_command, limit_option
from santi_cli.inputs import create_enum_choice, wait_option
from santi_cli.output import print_json
from santi_cli.polling import wait_for_state_change
from santi_cli.watch import UNSETTLED_STATES, require_completed
from santi_contract.http_client import build_path

_COLUMNS = {"inbox id": "inbox_id", "state": "state", "strand": "strand"}


@define_command(
    "receipt", example="santi receipt INBOX_ID --wait 60\nsanti receipt --state turn-failed"
)
@click.argument("inbox_id", required=False)
@wait_option
@click.option(
    "--state", type=create_enum_choice("turn_failed", "withdrawn"), help="List these instead."
)
@limit_option
@click.pass_obj
def command(
    session: Session, inbox_id: str | None, wait_seconds: int | None, state: str | None, limit: int
) -> None:
    """Show a message's receipt, or list receipts by --state and optionally --strand."""
    if state and inbox_id is None:
        session.reject_filter_flags("soul")
        strand = session.flags.get("strand")  # SANTI_STRAND_ID does not filter this list.
        session.print_list("/receipts", _COLUMNS, limit, state=state, strand=strand)
        return
    if state or inbox_id is None:
        raise click.UsageError("Give either an INBOX_ID or --state.")
    receipt = wait_for_state_change(
        session.client, build_path("receipts", inbox_id), UNSETTLED_STATES, wait_seconds or 0
    )
    print_json(receipt)
    if wait_seconds is not None:
        require_completed(session.client, receipt)

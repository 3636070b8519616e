"""Scoped tokens: the API credentials of confined shell calls and jobs.

A token is an HMAC followed by the id of its effect or job, so nothing is stored and it survives a
restart. It is valid only while that record says that the command is running.
"""

import hmac

from santi.security.principal import AgentPrincipal
from santi.security.scope import derive_scope
from santi_estate.errors import UnauthorizedError
from santi_estate.lifecycle import EffectState
from santi_estate.records.effects import EFFECTS
from santi_estate.records.jobs import JOBS, TERMINAL_STATES
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import Txn

TOKEN_PREFIX = "santiagent_"
_SIGNATURE_LENGTH = 32


class AgentTokens:
    def __init__(self, custody: str) -> None:
        # Independent of the operator key: a rotation keeps tokens, and an old key forges none.
        self._signing_key = hmac.digest(custody.encode(), b"agent tokens", "sha256")

    def issue_token(self, subject_id: str) -> str:
        """`subject_id` is the id of a shell call's effect, or of a job."""
        signature = hmac.digest(self._signing_key, subject_id.encode(), "sha256").hex()
        return f"{TOKEN_PREFIX}{signature[:_SIGNATURE_LENGTH]}{subject_id}"

    def authenticate_token(self, txn: Txn, token: str) -> AgentPrincipal:
        subject_id = token[len(TOKEN_PREFIX) + _SIGNATURE_LENGTH :]
        is_authentic = hmac.compare_digest(token.encode(), self.issue_token(subject_id).encode())
        strand_id = _find_running_strand_id(txn, subject_id) if is_authentic else None
        if strand_id is None or (strand := STRANDS.get(txn, strand_id)) is None:
            raise UnauthorizedError(
                "This scoped token is invalid, or its shell call or job has ended. "
                "Use the SANTI_API_KEY of the current call or job."
            )
        return AgentPrincipal(derive_scope(txn, strand))


def _find_running_strand_id(txn: Txn, subject_id: str) -> str | None:
    if effect := EFFECTS.get(txn, subject_id):
        return effect.strand if effect.state is EffectState.DISPATCHING else None
    job = JOBS.get(txn, subject_id)
    return job.origin.strand if job and job.state not in TERMINAL_STATES else None

"""Posts each incident's opening and resolution to `[alerts] url`, in order, at least once.

An alert that the receiver rejects permanently is dropped, so that it does not block later ones.
"""

import logging
from typing import NamedTuple, NoReturn

import trio
lazy import httpx2

from santi.config.holder import SettingsHolder
from santi.monitoring.alert_formats import AlertRequest, build_alert_request
from santi_estate.errors import InvalidError
from santi_estate.integrity.committer import Estate
from santi_estate.records.incidents import ALERTS, Transition
lazy from santi.outbound.client import create_client
lazy from santi.outbound.errors import describe_request_error
lazy from santi.outbound.urls import parse_http_url

_TIMEOUT_SECONDS = 15
_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 300
_RETRYABLE_CLIENT_STATUSES = (407, 408, 425, 429)
_log = logging.getLogger(__name__)


class DeliveryFailure(NamedTuple):
    cause: str  # Never contains the URL, which is often a secret.
    permanent: bool = False
    retry_after_seconds: int = 0


class Alerts:
    def __init__(self, estate: Estate, settings: SettingsHolder) -> None:
        self._estate = estate
        self._settings = settings
        self._alert_queued = trio.lowlevel.ParkingLot()

    def on_transition(self, _: Transition) -> None:
        self._alert_queued.unpark()

    async def run(self, task_status: trio.TaskStatus[None]) -> NoReturn:
        task_status.started()
        while True:
            with self._estate.read() as txn:
                oldest = next(ALERTS.scan(txn), None)
            if not self._settings.current.alerts.url:
                await self._settings.wait_for_swap(self._settings.current)
            elif oldest is None:
                await self._alert_queued.park()
            elif await self._deliver_alert(oldest[1]):
                await self._estate.commit_with_retry(ALERTS.delete, oldest[0])

    async def _deliver_alert(self, transition: Transition) -> bool:
        """Return True once the alert is accepted or rejected permanently, False after a reload."""
        backoff_seconds, snapshot = _MIN_BACKOFF_SECONDS, self._settings.current
        while failure := await self._attempt_delivery(transition):
            if failure.permanent and self._settings.current is snapshot:
                message = "the alert that %s is %s was rejected and is dropped: %s"
                _log.error(message, transition.held.key, transition.kind, failure.cause)
                break
            _log.warning("an alert could not be posted, and will be retried: %s", failure.cause)
            delay_seconds = max(backoff_seconds, failure.retry_after_seconds)
            if await self._settings.wait_for_swap(
                snapshot, min(delay_seconds, _MAX_BACKOFF_SECONDS)
            ):
                return False
            backoff_seconds = min(backoff_seconds * 2, _MAX_BACKOFF_SECONDS)
        return True

    async def _attempt_delivery(self, transition: Transition) -> DeliveryFailure | None:
        url = self._settings.current.alerts.url or ""
        try:
            return await post_alert(build_alert_request(url, transition))
        except InvalidError as error:
            return DeliveryFailure(str(error))
        except Exception as error:
            # The alert is stored, so a crash here would repeat at every boot.
            return DeliveryFailure(f"{type(error).__name__}: check alerts.url")


async def post_alert(request: AlertRequest) -> DeliveryFailure | None:
    """Send `request` once. Return None if the response is a 2xx."""
    if parse_http_url(request.url) is None:
        return DeliveryFailure("alerts.url is not an http:// or https:// URL")
    try:
        with trio.fail_after(_TIMEOUT_SECONDS):
            async with (
                create_client(request.headers) as client,
                client.stream("POST", request.url.strip(), content=request.body) as response,
            ):
                return None if response.is_success else _classify_response(response)
    except httpx2.RequestError as error:
        return DeliveryFailure(describe_request_error(error))
    except trio.TooSlowError:
        return DeliveryFailure(f"no response within {_TIMEOUT_SECONDS} s")


def _classify_response(response: httpx2.Response) -> DeliveryFailure:
    cause = f"HTTP {response.status_code}"
    if response.is_redirect:
        return DeliveryFailure(f"{cause}: set alerts.url to the redirect's target")
    if response.is_client_error and response.status_code not in _RETRYABLE_CLIENT_STATUSES:
        return DeliveryFailure(f"{cause}: check alerts.url", permanent=True)
    retry_after = response.headers.get("retry-after", "")
    return DeliveryFailure(cause, False, int(retry_after) if retry_after.isdecimal() else 0)

"""Every after-commit signal and its listeners."""

from santi.concurrency.notifier import KeyedNotifier
from santi.context.cache import ContextCache
from santi.jobs.service import JobService
from santi.jobs.watching import WallClockTimer
from santi.mail.long_polls import LongPolls
from santi.mail.service import MailService
from santi.maintenance.strand_removal import StrandRemover
from santi.monitoring import event_log
from santi.monitoring.alerts import Alerts
from santi.monitoring.metrics import Metrics
from santi.search.service import SearchService
from santi.security.secrets import Secrets
from santi.streams.events import Events
from santi.streams.hub import Hub
from santi.turns.batch_throttle import BatchThrottle
from santi.turns.scheduler import TurnScheduler
from santi_estate.ceremonies import strand_removal, turn_completion
from santi_estate.integrity.committer import BatchCommitted, Estate
from santi_estate.mail import members, messages, purge, wake, watchers
from santi_estate.records import (
    effects,
    environment,
    inbox,
    receipts,
    schedules,
    souls,
    strands,
    timeline,
    turn_events,
    usage,
    zones,
)
from santi_estate.records.incidents import Transition
from santi_estate.records.jobs import JobChanged, StampExpiryScheduled
from santi_estate.records.turns import StopRequested, TurnStarted, TurnWaiting


def register_listeners(
    estate: Estate,
    *,
    alerts: Alerts,
    batch_throttle: BatchThrottle,
    contexts: ContextCache,
    scheduler: TurnScheduler,
    events: Events,
    holds: LongPolls,
    hub: Hub,
    jobs: JobService,
    mail: MailService,
    metrics: Metrics,
    notifier: KeyedNotifier,
    remover: StrandRemover,
    schedule_alarm: WallClockTimer,
    search: SearchService,
    secrets: Secrets,
) -> None:
    """A signal's listeners run on the event loop, in the order listed, and must not block."""

    on, notify = estate.add_listeners, notifier.notify

    # Turns
    on(inbox.InboxReady, lambda signal: scheduler.wake_strand(signal.strand))
    on(
        TurnStarted,
        events.on_turn_started,
        scheduler.on_turn_started,
        batch_throttle.on_turn_started,
        event_log.log_turn_start,
    )
    on(TurnWaiting, events.on_turn_waiting)
    on(StopRequested, scheduler.on_stop_requested)
    on(
        turn_completion.TurnEnded,
        events.on_turn_ended,
        metrics.on_turn_ended,
        lambda signal: notify(signal.turn.id),
        event_log.log_turn_end,
    )
    on(timeline.EntryAppended, events.on_appended, search.transcripts.on_appended)
    on(effects.EffectChanged, events.on_effect_changed, lambda signal: notify(signal.effect.id))
    on(receipts.ReceiptSettled, events.on_receipt_settled, lambda signal: notify(signal.receipt.id))
    on(usage.TokensUsed, metrics.on_tokens_spent)

    # Souls and strands
    on(souls.SoulChanged, lambda signal: notify(signal.soul.id))
    on(environment.DeclarationChanged, secrets.on_declared)
    on(strands.StrandCreated, events.on_strand_changed)
    on(
        strand_removal.StrandEnded,
        events.on_strand_changed,
        remover.on_strand_ended,
        lambda signal: contexts.pop(signal.strand),
        lambda signal: hub.close_topic(signal.strand),
    )
    on(members.StrandRemoved, search.on_strand_removed)

    # Downstream zones
    on(
        turn_events.EventPublished,
        lambda signal: events.wake_zone(signal.prefix),
        lambda signal: notify(signal.prefix),
    )
    on(turn_events.FailurePublished, lambda signal: notify(signal.prefix))
    on(
        zones.ZoneRevoked,
        lambda signal: hub.close_topic(signal.prefix),
        lambda _: hub.wake_subscribers(),  # A zone's strand stream then checks its token.
    )

    # Jobs and schedules
    on(JobChanged, events.on_job_changed, jobs.on_job_changed)
    on(StampExpiryScheduled, jobs.retention_alarm.wake)
    on(schedules.SchedulesChanged, schedule_alarm.wake)

    # Mail
    on(messages.MessagePosted, search.on_mail_changed, holds.on_posted)
    on(purge.ProjectPurged, search.on_mail_changed)
    on(watchers.WatcherEvicted, holds.on_watcher_evicted)
    on(watchers.WatcherStarted, holds.on_watcher_started)
    on(wake.WakeDeferred, mail.on_work_scheduled)
    on(purge.ProjectTombstoned, mail.on_work_scheduled)

    # Monitoring
    on(Transition, events.on_incident_changed, alerts.on_transition, event_log.log_transition)
    on(BatchCommitted, metrics.on_batch_committed)

"""`nexjob jobs`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from nexjob_core.admin import actions
from nexjob_core.admin.actions import Action
from nexjob_core.admin.found import FoundJobs, Outcome
from nexjob_core.cli.job_views import details_json, print_details, print_rows, row_json
from nexjob_core.cli.output import print_json, print_json_list
from nexjob_core.cli.selection import TargetAndIds, app_and_ids, selecting
from nexjob_core.cli.target import Json
from nexjob_core.errors import ConfigError
from nexjob_core.store import JobRow
from nexjob_core.support.text import counted

commands = typer.Typer(no_args_is_help=True, help="Find jobs, look into them, and act on one or on many.")

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count the jobs, and change nothing.")]
Limit = Annotated[int | None, typer.Option(min=1, help="The most to take.")]


@commands.command("list")
@selecting
def list_jobs(
    jobs: FoundJobs,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to show.")] = 50,
    oldest_first: Annotated[bool, typer.Option("--oldest-first", help="Begin with the oldest.")] = False,
    json: Json = False,
) -> None:
    """List jobs, newest first."""
    seen, jobs = 0, jobs.oldest_first() if oldest_first else jobs

    def pages() -> Iterator[list[JobRow]]:
        nonlocal seen
        for page in jobs.limit(limit + 1).pages():
            seen, page = seen + len(page), page[: limit - seen]
            yield page

    if json:
        marked = ((page, jobs.asked_to_stop(page)) for page in pages())
        print_json_list(row_json(job, job.id in stopping) for page, stopping in marked for job in page)
    else:
        for page in filter(None, pages()):
            print_rows(page, jobs.asked_to_stop(page))
        if not seen:
            print("No job matches.")
    if seen > limit:
        print(f"More match than these {limit}. Raise --limit to see them.", file=sys.stderr)


@commands.command()
def show(
    arguments: TargetAndIds = None,
    body: Annotated[bool, typer.Option("--body", help="Write only the body, byte for byte.")] = False,
    json: Json = False,
) -> None:
    """Show one job: its input, and each attempt's error and logs."""
    app, ids = app_and_ids(arguments)
    if len(ids) != 1:
        raise ConfigError("Give the id of one job, as in: nexjob jobs show shop:app 17")
    found = app.store.details(app.name, ids)
    if not found:
        raise ConfigError(f"{app.name} has no job {ids[0]}.")
    is_stopping = bool(actions.asked_to_stop(app.store, app.name, [found[0].job]))
    if body:
        sys.stdout.buffer.write(found[0].body or b"")
    elif json:
        print_json(details_json(found[0], is_stopping))
    else:
        print_details(found[0], is_stopping)


@commands.command()
@selecting
def retry(
    jobs: FoundJobs,
    dry_run: DryRun = False,
    limit: Limit = None,
    json: Json = False,
    out_of_order: Annotated[
        bool,
        typer.Option("--out-of-order", help="Also retry jobs whose order key has newer jobs."),
    ] = False,
) -> None:
    """Run failed jobs, and those in back-off, again now with all their attempts."""
    action = actions.RETRY_OUT_OF_ORDER if out_of_order else actions.RETRY
    done = _limited(jobs, limit).perform(action, dry_run)
    # After a bad deploy most jobs are in back-off, and have neither failed nor finished.
    in_back_off = jobs.left_in_back_off()
    _report(action, done, dry_run, json, overtaken=done.skipped, in_back_off=in_back_off)
    if in_back_off and not json:
        print(f"Left {counted(in_back_off, 'job')} in back-off, which --state scheduled takes.")
    if done.skipped:
        reason = f"{action.why_spared}. To retry all the same, add --out-of-order."
        if not dry_run:
            raise ConfigError(f"Left {counted(done.skipped, 'overtaken job')} alone: {reason}")
        if not json:
            print(f"Would leave {counted(done.skipped, 'overtaken job')} alone: {reason}")
    _complain(action, done, dry_run)


@commands.command()
@selecting
def replay(jobs: FoundJobs, dry_run: DryRun = False, limit: Limit = None, json: Json = False) -> None:
    """Make new jobs from the stored bodies of finished ones."""
    done = _limited(jobs, limit).replay(dry_run=dry_run)
    _report(actions.REPLAY, done, dry_run, json, repeats=done.skipped)
    if done.skipped and not json:
        print(f"Passed over {counted(done.skipped, 'job')}: {actions.REPLAY.why_spared}.")
    _complain(actions.REPLAY, done, dry_run)


@commands.command()
@selecting
def cancel(jobs: FoundJobs, dry_run: DryRun = False, limit: Limit = None, json: Json = False) -> None:
    """Cancel unfinished jobs, interrupting those that run, and free the keys that failed ones hold."""
    done = _limited(jobs, limit).cancel(dry_run=dry_run)
    _report(actions.CANCEL, done, dry_run, json, stopping=done.stopping, unblocked=done.unblocked)
    _complain(actions.CANCEL, done, dry_run)


@commands.command()
@selecting
def delete(
    jobs: FoundJobs,
    dry_run: DryRun = False,
    limit: Limit = None,
    json: Json = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete jobs that are not running, with their bodies, logs and errors."""
    jobs = _limited(jobs, limit)
    agreed = None if yes or dry_run else jobs.proposal(actions.DELETE)
    if agreed and agreed.jobs:
        question = f"Delete {counted(agreed.jobs, 'job')} for good?"
        typer.confirm(" ".join([question, *jobs.consequences(actions.DELETE)]), abort=True)
    done = jobs.perform(actions.DELETE, dry_run, agreed=agreed)
    _report(actions.DELETE, done, dry_run, json)
    _complain(actions.DELETE, done, dry_run)


def _limited(jobs: FoundJobs, limit: int | None) -> FoundJobs:
    return jobs if limit is None else jobs.limit(limit)


def _report(action: Action, done: Outcome, dry_run: bool, json: bool, **more: int) -> None:
    if json:
        print_json({"taken": done.taken, "refused": done.refused, **more, "dry_run": dry_run})
    else:
        print(f"{action.sentence(done.taken, done.unblocked, done.stopping, would=dry_run)}.")


def _complain(action: Action, done: Outcome, dry_run: bool) -> None:
    """Fails the command if the action could not take every job that it was given."""
    if done.refused and not dry_run:
        left = counted(done.refused, "job")
        raise ConfigError(f"Left {left} alone: {action.verb} takes only {action.applies_to}.")

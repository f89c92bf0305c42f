"""The dashboard's pages and actions.

Each is a function from a `PageRequest` to a response, listed here by its path under the app's URL.
"""

from nexjob_core.dashboard.pages import acting, audit, controls, fleet, job, jobs, overview, stuck

PAGES = {
    "": overview.overview,
    "failures": stuck.failures,
    "retried/{id}": stuck.retried_group,
    "blocked": stuck.blocked,
    "jobs": jobs.listing,
    "jobs/{id}": job.show,
    "jobs/{id}/body": job.body,
    "search": jobs.search,
    "confirm": acting.confirm,
    "queues": fleet.queues,
    "bindings": fleet.bindings,
    "throttles": fleet.throttles,
    "workers": fleet.workers,
    "schedules": fleet.schedules,
    "audit": audit.trail,
}
ACTIONS = {
    "jobs/{verb}": acting.act,
    "queues/{verb}": controls.steer_queue,
    "bindings/{verb}": controls.steer_binding,
    "schedules/{verb}": controls.steer_schedule,
    "forget/{verb}": controls.forget,
}

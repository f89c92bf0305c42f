-- A condition for each field of Where, and then those that a search adds. A dialect has `with_tag`.

-- name: with_app
app = :app

-- name: with_ids
inputs.id in :ids

-- name: with_states
state in :states

-- name: with_names
name in :names

-- name: with_queues
queue in :queues

-- name: with_binding
binding = :binding

-- name: with_key
key_hash = :key_hash and message_key = :key

-- name: with_since
created_at >= :since

-- name: with_until
created_at < :until

-- name: with_finished_since
finished_at >= :finished_since

-- name: with_due_before
run_at < :due_before

-- name: with_attempted
case when attempt > 0 then 1 else 0 end = :attempted

-- name: with_broker_ref
broker_ref = :broker_ref

-- name: with_follows
follows = :follows

-- name: with_cause
cause = :cause

-- name: with_tenant
tenant = :tenant

-- name: with_worker
state = 'processing' and worker = :worker

-- name: with_kind
queue = :kind_queue and name = :kind_name and state = :kind_state

-- name: with_hold
holds_key = 1

-- name: with_no_hold
holds_key = 0

-- name: with_no_holds_row
state <> 'failed'

-- Parents, children, deadlines, and the dedupe keys that have a policy.
-- An edge joins a live child to a parent that it waits for. The parent's end sets `outcome`. Then `promote` drops the
-- edge if that is success, and otherwise makes the child overdue and sets `noted`.

-- name: dedupe_keys_of
select id, dedupe_key from nexjob_inputs not indexed where id in :ids and dedupe_key is not null

-- name: delete_dedupe_keys
delete from nexjob_dedupe_keys where digest in :digests

-- name: parent_states
select id, null as outcome from nexjob_live not indexed where id in :ids and state <> 'failed'
union all
select id, state from nexjob_history not indexed where id in :ids

-- name: mark_parents
update nexjob_live set has_dependencies = 1 where id in :ids

-- name: drop_edges_to
delete from nexjob_edges indexed by nexjob_edges_by_child where child in :ids

-- name: apps_of_children
select distinct app from nexjob_edges indexed by nexjob_edges_open where outcome is null and parent in :ids

-- name: end_edges_from
update nexjob_edges indexed by nexjob_edges_open set outcome = :outcome where outcome is null and parent in :ids

-- name: ended_edges
select child, parent, outcome from nexjob_edges indexed by nexjob_edges_ended
where outcome is not null and noted = 0 and app = :app
order by child, parent limit :limit

-- name: drop_met_edges
delete from nexjob_edges indexed by nexjob_edges_by_child
where child in :children and noted = 0 and outcome = 'succeeded' and (child < :child or parent <= :parent)

-- name: note_edges
update nexjob_edges indexed by nexjob_edges_by_child set noted = 1
where child in :children and noted = 0 and outcome is not null and (child < :child or parent <= :parent)

-- name: strand
update nexjob_live set expires_at = 0 where id in :ids

-- name: children
select id, awaits, parked, run_at from nexjob_live not indexed where id in :ids

-- name: overdue
select id, claim_token, attempt from nexjob_live indexed by nexjob_live_expiring
where app = :app and expires_at is not null and expires_at <= :now and state <> 'processing'
order by expires_at limit :limit

-- name: failed_parents
select child, parent, outcome from nexjob_edges indexed by nexjob_edges_by_child where child in :ids and noted = 1

-- name: awaited_parents
select child, parent from nexjob_edges indexed by nexjob_edges_by_child
where child in :ids and (outcome is null or outcome <> 'succeeded')
order by parent

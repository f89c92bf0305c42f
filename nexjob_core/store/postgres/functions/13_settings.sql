-- The live table swings between empty and huge faster than its statistics follow, so the functions that the store
-- calls may use nothing but indexes, and keep their plans. Set here and not for the session, it holds behind PgBouncer
-- too. `pg_temp` comes last, or a handler's temporary table could hide one of ours.
do $$
declare
    name text;
begin
    foreach name in array '{
        put, enqueue, claim, lease, look, ready_tenants, tenant_counts, busy_workers, in_flight, write, save, promote,
        retry, unblock, delete, purge, prune_expired
    }'::text[] loop
        execute format($alter$
            alter function %I set search_path = nexjob_store, pg_temp
            set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off
            set jit = off set plan_cache_mode = force_generic_plan set work_mem = '64MB' set lock_timeout = '10s'
        $alter$, name);
    end loop;
end $$;

create or replace function nexjob_store.count_moves(counted nexjob_store.minutes[]) returns void language plpgsql as $$
declare
    kind nexjob_store.minutes;
begin
    if cardinality(counted) > 1 then
        counted := array(select each from unnest(counted) each order by line, state, fingerprint);
    end if;
    foreach kind in array coalesce(counted, '{}') loop
        if kind.state <> 'enqueued' then
            insert into nexjob_store.totals as total
            values (kind.line, kind.state, kind.fingerprint, kind.shard, kind.count)
            on conflict on constraint totals_pkey do update set count = total.count + kind.count;
        end if;
        insert into nexjob_store.minutes as minute values (kind.*)
        on conflict on constraint minutes_pkey do update
        set count = minute.count + kind.count,
            run_seconds = minute.run_seconds + kind.run_seconds,
            wait_seconds = minute.wait_seconds + kind.wait_seconds;
    end loop;
end $$;

-- Takes moves in order of id. Returns the ids that it refused, the lowest turn that it may have enqueued,
-- the apps of the finished jobs' children, and what it claimed for the heir, if there is one.
create or replace function nexjob_store.move(
    moves nexjob_store.moves, follow_ups nexjob_store.new_jobs, heir nexjob_store.heir, skew double precision,
    out refused bigint[], out first_turn bigint, out child_apps text[], out claims nexjob_store.claim[]
) language plpgsql as $$
declare
    now timestamptz := nexjob_store.now(skew);
    done nexjob_store.moved;
    vacant nexjob_store.spot[];
    empty nexjob_store.spot[];
    opened bigint[];
    step record;
begin
    perform nexjob_store.commit_durably();
    if (true = any (moves.plain)) is not false then
        done := nexjob_store.finish_packs(moves, now);
    end if;
    if done.count is distinct from cardinality(moves.id) then
        done := nexjob_store.move_rows(moves, done, now);
    end if;
    refused := '{}';
    if done.count < cardinality(moves.id) then
        refused := array(select id from unnest(moves.id) id where (done.ids @> id) is not true);
    end if;

    vacant := done.vacant;
    if vacant is not null and exists (select from unnest(vacant) where next is null) then
        step := nexjob_store.look_behind(vacant);
        vacant := step.vacant;
        empty := step.empty;
    end if;
    if empty is not null or follow_ups.line is not null or done.tied_ids is not null then
        if follow_ups.parent is not null then
            perform nexjob_store.lock_jobs(follow_ups.parent);
        end if;
        -- Jobs before lanes, as for those parents.
        perform from unnest(vacant) spot
        cross join lateral (
            select from nexjob_store.live where parked and lane = spot.lane and place = spot.next for update
        ) successor;
        -- One pass for both kinds of lane, or two finishers whose follow-ups cross would deadlock.
        opened := nexjob_store.lock_lanes(array(select lane from unnest(empty)) || follow_ups.lane);
        if done.tied_ids is not null then
            child_apps := nexjob_store.untie(done.tied_ids, now);
        end if;
        if follow_ups.line is not null then
            perform nexjob_store.add_jobs(follow_ups, opened, refused, now);
        end if;
        if empty is not null then
            vacant := vacant || nexjob_store.close_if_empty(empty);
        end if;
    end if;
    first_turn := done.first_turn;
    if vacant is not null then
        step := nexjob_store.pass_on(vacant, heir, heir.worker is null and cardinality(moves.id) = 1, skew);
        first_turn := least(first_turn, step.first_turn);
        claims := step.claims;
    end if;
    perform nexjob_store.count_moves(done.counted);
    if moves.to_trim is not null or moves.to_drop is not null then
        perform nexjob_store.discard(moves.to_trim, moves.to_drop, refused);
    end if;
end $$;

-- Takes them in order of id.
create or replace function nexjob_store.save(ids bigint[], fences bigint[], progresses bytea[])
returns void language plpgsql as $$
declare
    saved record;
begin
    perform nexjob_store.commit_durably();
    perform nexjob_store.unpack(ids);
    for saved in select unnest(ids) as id, unnest(fences) as fence, unnest(progresses) as progress loop
        update nexjob_store.live set progress = saved.progress
        where state = 'processing' and id = saved.id and fence = saved.fence;
    end loop;
end $$;

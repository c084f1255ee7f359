#!lua flags=allow-oom
-- uses: settling claiming
-- Returns the offers, the revision, due_at and mail_at; or nil if the worker is fenced off.

local last = call('HGET', P .. 'sequences', request.worker)
if not last or request.sequence <= tonumber(last) then return false end
if tonumber(last) < request.confirmed then
  -- A crash or a failover has undone an exchange, so the worker is wrong about what it holds.
  call('HDEL', P .. 'sequences', request.worker)
  return false
end
call('HSET', P .. 'sequences', request.worker, string.format('%d', request.sequence))

for _, ends in ipairs(request.ends) do end_jobs(unpack(ends)) end
if request.moves[1] then move_jobs(request.moves) end
flush()

local offers = {}
for i, want in ipairs(request.wants) do offers[i] = claim_for(want) end
return {
  offers,
  version_of(REVISION),
  first_of('due') or false,
  call('ZRANGE', P .. 'inbox', '0', '0', 'WITHSCORES')[2] or false,
}

#!lua flags=allow-oom
-- uses: deleting filters
-- Deletes up to `limit` ended jobs, oldest first, sparing the newest `keep` and those still needed.
-- Returns how many it deleted and how many it passed over; and the ending to go on from, if it
-- stopped only because it had used up its budget.

local sub, decode = string.sub, struct.unpack

local function advance(group)
  local ending = next_member(group.rest)
  if ending then group.ending, group.a, group.b, group.n = ending, decode('>I4I4I6', ending) end
  return ending
end

local function open_heap(groups, expected)
  local heap = {}
  local min, max = request.past and '(' .. ARGV[request.past] or '-', '(' .. ARGV[request.before]
  for _, group in ipairs(groups) do
    group.rest = open_stream('ended:' .. group.name, min, max, math.floor(expected / #groups) + 1)
    if advance(group) then push(heap, group) end
  end
  return heap
end

-- A group's deleted jobs lie side by side in its list, up to the next one that is needed.
local function remove_run(group)
  if not group.first then return end
  local name = P .. 'ended:' .. group.name
  tally('counts', group.name, -call('ZREMRANGEBYLEX', name, '[' .. group.first, '[' .. group.last))
  group.first = nil
end

local groups, excess = matching_groups(), -request.keep
for _, group in ipairs(groups) do excess = excess + group.jobs end
if excess <= 0 then return {0, 0, false} end

local heap = open_heap(groups, math.min(request.limit, excess, budget))
local limit, needed, past = request.limit, 0, false

local function has_more()
  return heap[1] ~= nil and deleted < limit and deleted + needed < excess
end

while budget > 0 and has_more() do
  local group = heap[1]
  past = group.ending
  if delete_unless_needed(sub(past, 15), sub(past, 9, 14), group.n) then
    group.first, group.last = group.first or past, past
  else
    needed = needed + 1
    remove_run(group)
  end
  if not advance(group) then pop(heap) elseif heap[2] then sink(heap) end
end
for _, group in ipairs(groups) do remove_run(group) end
return {finish_deleting(), needed, has_more() and past}

#!lua flags=allow-oom
-- uses: deleting filters
-- Deletes up to `limit` ended jobs, oldest first, sparing the newest `keep` and those still needed.
-- Returns how many it deleted and how many it passed over; and the stamp to go on from, if it
-- stopped only because it had used up its `budget`.

local STAMP = '>I4I4I6'

local function advance(head)
  head.stamp = next_member(head.rest)
  if head.stamp then head.a, head.b, head.n = struct.unpack(STAMP, head.stamp) end
  return head.stamp
end

local function open_heads(groups, limit)
  local heap = {}
  local min, max = request.past and '(' .. ARGV[request.past] or '-', '(' .. ARGV[request.before]
  for _, group in ipairs(groups) do
    group.rest = open_stream('ended:' .. group.name, min, max, math.floor(limit / #groups) + 1)
    if advance(group) then push(heap, group) end
  end
  return heap
end

-- The next `count` jobs in the order in which they ended.
local function oldest(heap, count)
  local seqs, stamps, groups = {}, {}, {}
  for i = 1, count do
    local head = heap[1]
    if not head then break end
    seqs[i], stamps[i], groups[i] = string.sub(head.stamp, 9), head.stamp, head
    if not advance(head) then pop(heap) elseif heap[2] then sink(heap) end
  end
  return seqs, stamps, groups
end

local groups, total = matching_groups(), 0
for _, group in ipairs(groups) do total = total + group.jobs end
local needed, past = 0, false

local function room()
  return math.min(request.limit, total - request.keep - needed) - #deleted_seqs
end

if room() <= 0 then return {0, 0, false} end
local heap = open_heads(groups, math.min(room(), budget))
while heap[1] and room() > 0 and budget > 0 do
  local seqs, stamps, owners = oldest(heap, math.min(room(), budget))
  for i, packed in ipairs(read_many('jobs', seqs)) do
    local _, _, id = cmsgpack.unpack_limit(packed, 2, 1)
    if delete_unless_needed(id, seqs[i]) then
      local group = owners[i]
      group.stamps = group.stamps or batch('ZREM', 'ended:' .. group.name)
      group.stamps[#group.stamps + 1] = stamps[i]
    else
      needed = needed + 1
    end
    past = stamps[i]
    if budget <= 0 then break end
  end
end

for _, group in ipairs(groups) do
  if group.stamps then tally('counts', group.name, -#group.stamps) end
end
return {finish_deleting(), needed, budget <= 0 and room() > 0 and past}

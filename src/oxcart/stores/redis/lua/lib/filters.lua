local function matches_pair(queue, task)
  return (request.queue or queue) == queue and (request.task or task) == task
end

-- The (state, pair) groups that have jobs and match the request's `states`, `queue` and `task`.
local function matching_groups()
  local counts, groups = call('HGETALL', P .. 'counts'), {}
  for i = 1, #counts, 2 do
    local state, queue, task = string.match(counts[i], '(.)(.*)\t(.*)')
    if request.states[state] and matches_pair(queue, task) then
      groups[#groups + 1] = {name = counts[i], state = state}
    end
  end
  return groups
end

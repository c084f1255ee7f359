-- uses: indexes merging
-- Deleting ended jobs with their notes and edges. Nothing is written until `finish_deleting`.

local BLANK = string.rep('\0', CELL)
local has_edges = exists('edges')
local deleted, deleted_seqs, deleted_ids, touched_pages = 0, {}, {}, {}

-- How many more jobs and edges this script may look at before it lets other clients in.
local budget = STEP

local function is_needed(id)
  for edge in next_member, open_stream('children', '[' .. id .. '\t', '(' .. id .. '\n', 4) do
    budget = budget - 1
    local child = call('HGET', P .. 'ids', string.sub(edge, #id + 2))
    local state = child and listed_state(struct.unpack('>I6', child))
    if state and state ~= COMPLETED and state ~= CANCELLED then return true end
  end
  return false
end

local function delete_edge(parent, child, place)
  local name = parent .. '\t' .. child
  later('HDEL', 'edges', name)
  later('ZREM', 'children', name)
  later('ZREM', 'open', name)
  later('ZREM', 'parents', child .. '\t' .. place .. parent)
  budget = budget - 1
end

local function delete_edges(id)
  local from = under('children', id)
  for i, place in ipairs(read_many('edges', from)) do
    delete_edge(id, string.sub(from[i], #id + 2), place)
  end
  for _, member in ipairs(under('parents', id)) do
    delete_edge(string.sub(member, #id + 10), id, string.sub(member, #id + 2, #id + 9))
  end
end

-- Says whether the job was deleted, and so whether the caller must take it out of its indexes.
local function delete_unless_needed(id, seq, n)
  budget = budget - 1
  if has_edges then
    if is_needed(id) then return false end
    delete_edges(id)
  end
  deleted = deleted + 1
  deleted_seqs[deleted], deleted_ids[deleted] = seq, id
  set_cell(n, BLANK)
  touched_pages[n - n % PAGE] = true
  return true
end

-- The page that the next job will be written to stays listed, since `reserve` lists a page once.
local function drop_blank_pages()
  local next_seq = call('HGET', P .. 'meta', 'seq') + 1
  for first in pairs(touched_pages) do
    local page = cell_at(first)
    if first + PAGE <= next_seq and call('BITPOS', page, '1') == -1 then
      call('DEL', page)
      call('ZREM', P .. 'pages', first / PAGE)
    end
  end
end

local function delete_notes()
  for i, is_noted in ipairs(read_rare('noted', deleted_ids)) do
    if is_noted then
      call('UNLINK', P .. 'notes:' .. deleted_ids[i])
      later('HDEL', 'noted', deleted_ids[i])
    end
  end
end

-- Returns how many jobs were deleted.
local function finish_deleting()
  if deleted == 0 then return 0 end
  for _, name in ipairs({'jobs', 'outcomes', 'args', 'results', 'watched'}) do
    if exists(name) then write_many('HDEL', name, deleted_seqs) end
  end
  write_many('HDEL', 'ids', deleted_ids)
  delete_notes()
  flush()
  drop_blank_pages()
  return deleted
end

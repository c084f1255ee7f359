#!lua flags=no-writes
-- uses: rows
-- Returns how many of the ids were dealt with, and the rows among those.

local seqs, places = find_ids(request.ids)
local rows = rows_for(seqs, request.bare)
return {#rows < #seqs and places[#rows] or #request.ids, rows}

#!lua flags=allow-oom
-- uses: jobs
-- Sets the notes of jobs that the worker holds, and returns how many.

if call('HEXISTS', P .. 'sequences', request.worker) == 0 then return 0 end
local written = 0
for _, note in ipairs(request.notes) do
  local id, key, value = unpack(note)
  local seq = call('HGET', P .. 'ids', id)
  local hold = seq and call('HGET', P .. 'holds', seq)
  if hold and read_hold(hold) == request.worker then
    set_note(id, key, ARGV[value])
    written = written + 1
  end
end
write_batches()
return written

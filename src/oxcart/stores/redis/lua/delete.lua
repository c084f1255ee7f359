#!lua flags=allow-oom
-- uses: deleting
-- Deletes the ended jobs among `ids` that are not needed, for as long as its budget lasts.
-- Returns how many of the ids were dealt with, and how many jobs were deleted.

local seqs, places = find_ids(request.ids)
for i, job in ipairs(load_jobs(seqs)) do
  if has_ended(job.state) and not needed_by(job.id) then
    delete_job(job.id, job.seq, job.n)
    leave(job)
  end
  if budget <= 0 then return {places[i], finish_deleting()} end
end
return {#request.ids, finish_deleting()}

-- Lists one replica in each group and sums the group. The layouts are those of roster.rs.
-- KEYS: the operator's cap, the group of all replicas, then a group for each ceiling.
local replica, lapse, mark, at = struct.unpack('<c8dd', ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

---@type string[]
local reply = { '' }
local other_secrets = 0
for index = 2, #KEYS do
  local demand, rate
  demand, rate, at = struct.unpack('<dd', ARGV[1], at)
  local joined = redis.call('HSET', KEYS[index], replica, struct.pack('<dddc8d', now, demand, rate, replica, mark))
  redis.call('EXPIRE', KEYS[index], 10)
  local members, demands, rates = 0, 0, 0
  for _, entry in ipairs(redis.call('HVALS', KEYS[index])) do
    local seen, its_demand, its_rate, member = struct.unpack('<dddc8', entry)
    if math.abs(now - seen) > lapse then
      redis.call('HDEL', KEYS[index], member)
    else
      members, demands, rates = members + 1, demands + its_demand, rates + its_rate
      -- Release 0.1.0 writes no mark of its secret.
      local its_mark = #entry > 32 and struct.unpack('<d', entry, 33) or 0
      if its_mark ~= mark and its_mark > 0 and mark > 0 then
        other_secrets = 1
      end
    end
  end
  reply[index] = struct.pack('<dddd', joined, members, demands, rates)
end

local cap = redis.pcall('GET', KEYS[1])
reply[1] = struct.pack('<ddd', cap and (tonumber(cap) or -1) or math.huge, redis.call('PTTL', KEYS[1]), other_secrets)
return table.concat(reply)

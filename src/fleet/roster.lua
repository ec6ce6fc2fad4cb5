-- Lists one replica in each group and sums the group. The layouts are those of roster.rs.
-- KEYS: the operator's cap, the group of all replicas, then a group for each ceiling.
local replica, lapse, at = struct.unpack('<c8d', ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local cap = redis.pcall('GET', KEYS[1])
---@type string[]
local reply = { struct.pack('<dd', cap and (tonumber(cap) or -1) or math.huge, redis.call('PTTL', KEYS[1])) }
for index = 2, #KEYS do
  local demand, rate
  demand, rate, at = struct.unpack('<dd', ARGV[1], at)
  local joined = redis.call('HSET', KEYS[index], replica, struct.pack('<dddc8', now, demand, rate, replica))
  redis.call('EXPIRE', KEYS[index], 10)
  local members, demands, rates = 0, 0, 0
  for _, entry in ipairs(redis.call('HVALS', KEYS[index])) do
    local seen, its_demand, its_rate, member = struct.unpack('<dddc8', entry)
    if math.abs(now - seen) > lapse then
      redis.call('HDEL', KEYS[index], member)
    else
      members, demands, rates = members + 1, demands + its_demand, rates + its_rate
    end
  end
  reply[index] = struct.pack('<dddd', joined, members, demands, rates)
end
return table.concat(reply)

-- Adds one replica's spending to the fleet's buckets. The layouts are those of ledger.rs.
-- KEYS: the replica's last sequence number, the list of debtors, then the buckets.
local sequence, cursor, page, lag, memory, at = struct.unpack('<ddddd', ARGV[1])
local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = micros / 1e6

-- Written first: whatever fails later, the batch is not counted again.
local last = tonumber(redis.call('GET', KEYS[1])) or 0
redis.call('SET', KEYS[1], math.max(sequence, last), 'EX', 3600)

---@type string[]
local reply = { '' }
local listed_for = 0
for index = 3, #KEYS do
  local id, rate, burst, spent, known
  id, rate, burst, spent, known, at = struct.unpack('<c12fddd', ARGV[1], at)
  local owed, usage, old_rate = -math.huge, 0, rate
  local stored = redis.call('GET', KEYS[index])
  if stored then
    local stamp
    owed, usage, old_rate, stamp = struct.unpack('<dddd', stored)
    local elapsed = math.max(now - stamp, 0)
    owed, usage = owed - elapsed * old_rate, usage * math.exp(-elapsed / memory)
  end
  if rate == 0 then
    rate = old_rate
  elseif sequence > last and (spent > 0 or known > owed or rate ~= old_rate) then
    local before = math.max(owed, 0)
    -- Spending is reported late, so a bucket keeps `lag` seconds of credit for it.
    owed = math.max(owed, known, -rate * lag) + spent
    local lasts = math.ceil(math.min(owed / rate + 2, 1e9))
    redis.call('SET', KEYS[index], struct.pack('<dddd', owed, usage + spent, rate, now), 'EX', lasts)
    -- Other replicas hear of a slow bucket as the last token of each quarter goes.
    if burst > 0 and math.floor(4 * (owed + 1) / burst) > math.floor(4 * (before + 1) / burst) then
      micros = micros + 1
      redis.call('ZADD', KEYS[2], micros, id)
      listed_for = math.max(listed_for, lasts + math.ceil(math.min(burst / rate, 1e9)))
    end
  end
  reply[index - 1] = struct.pack('<ddd', owed, usage, rate)
end

if listed_for > 0 then
  redis.call('ZREMRANGEBYRANK', KEYS[2], 0, -100001)
  redis.call('EXPIRE', KEYS[2], math.max(listed_for, redis.call('TTL', KEYS[2])))
end
local debtors = redis.call('ZRANGEBYSCORE', KEYS[2], cursor + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, page)
for index = 1, #debtors, 2 do
  reply[#reply + 1], cursor = debtors[index], debtors[index + 1]
end
reply[1] = struct.pack('<d', cursor)
return table.concat(reply)

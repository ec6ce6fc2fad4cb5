-- Adds one replica's spending to the fleet's buckets. The layouts are those of ledger.rs.
-- KEYS: the replica's last sequence number, the list of debtors, the two keys of orders.lua, then the buckets.
local sequence, cursor, page, lag, memory, quick, heard, at = struct.unpack('<ddddddd', ARGV[1])
local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = micros / 1e6

-- A gap in the numbers means that Redis has lost data. The half says so again to a resent batch.
local last = tonumber(redis.call('GET', KEYS[1])) or 0
local lost = last < sequence - 1 or last == sequence + 0.5
-- Written first: whatever fails later, the batch is not counted again.
redis.call('SET', KEYS[1], math.max(lost and sequence + 0.5 or sequence, last), 'EX', 3600)

-- A replica that has yet to hear of a reset must not bring the debt back.
local was_reset = {}
if (tonumber(redis.call('GET', KEYS[3])) or 0) > heard then
  for _, entry in ipairs(redis.call('HVALS', KEYS[4])) do
    local version, id, kind = struct.unpack('<dc12I4', entry)
    was_reset[id] = was_reset[id] or kind == 3 and version > heard
  end
end

-- A window's count is a bucket that is never repaid. The bits of its rate hold the end of its
-- period, in seconds modulo CYCLE: see reset.rs.
local CYCLE = 2 ^ 28

---@param rate number
---@return number?
local function reset_in(rate)
  local bits = struct.unpack('<I4', struct.pack('<f', rate))
  return bits >= CYCLE and bits < 2 * CYCLE and bits or nil
end

---@type string[]
local reply = { '' }
local listed_for = 0
for index = 5, #KEYS do
  local id, rate, burst, most, spent, known, period, carried
  id, rate, burst, most, spent, known, period, carried, at = struct.unpack('<c12fddddff', ARGV[1], at)
  if was_reset[id] then
    spent, known = 0, -math.huge
  end
  local owed, usage, old_rate, old_burst, aside, aside_rate = -math.huge, 0, rate, burst, 0, 1
  local stored = redis.call('GET', KEYS[index])
  if stored then
    local stamp
    owed, usage, old_rate, stamp = struct.unpack('<dddd', stored)
    -- Release 0.1.0 writes and reads only the first four numbers.
    if #stored > 32 then
      old_burst = struct.unpack('<d', stored, 33)
    end
    if #stored > 40 then
      aside, aside_rate = struct.unpack('<dd', stored, 41)
    end
    local elapsed = math.max(now - stamp, 0)
    owed, usage = owed - elapsed * old_rate, usage * math.exp(-elapsed / memory)
    aside = math.max(aside - elapsed * aside_rate, 0)
  end
  local before, kept_burst = math.max(owed, 0), burst
  local reset, old_reset = reset_in(rate), reset_in(old_rate)
  local left = reset and most
  if reset then
    -- The later period wins. A debt from when the window was a bucket counts in this period.
    local ahead = old_reset and (reset - old_reset + CYCLE / 2) % CYCLE - CYCLE / 2 or 0
    if ahead < 0 or left <= 0 then
      rate, spent, known = old_rate, 0, -math.huge
    elseif ahead > 0 then
      -- What a metered count overshot is taken from the period after it. Months differ in length.
      before = ahead < 1.5 * period and math.max(math.min(before - old_burst, carried * burst), 0) or 0
    end
    owed, most, aside = before, math.huge, 0
  elseif most == 0 and old_reset then
    -- Only a line that knows the period may change its count.
    rate, most, spent, known = old_rate, math.huge, 0, -math.huge
  elseif most == 0 then
    -- The replica has seen no request, so its idea of the terms changes nothing.
    rate, most, kept_burst = old_rate, math.huge, stored and old_burst or 0
  elseif old_burst == 0 then
    old_burst = burst
  end
  local new_terms = most < math.huge and (rate ~= old_rate or burst ~= old_burst)
  local migrated = reset and not old_reset and rate ~= old_rate
  local changed = spent ~= 0 or known > owed or owed > most or new_terms or migrated
  if rate > 0 and sequence > last and changed then
    -- Spending is reported late, so a bucket keeps `lag` seconds of credit for it.
    owed = math.max(owed, known, -rate * lag)
    -- A debt from larger terms is cut to the bucket. The whole is set aside, and returns with them.
    local grown = new_terms and burst > old_burst
    owed = grown and math.max(owed, aside) or owed
    if new_terms and owed > burst then
      if owed > aside then
        aside, aside_rate = owed, old_rate
      end
      owed = burst
    elseif grown then
      aside = 0
    end
    -- Spending is negative where estimates were given back.
    owed = math.max(math.min(owed + spent, most), -rate * lag)
    local lasts = math.ceil(math.min((left or math.max(owed / rate, aside / aside_rate)) + 2, 1e9))
    lasts = lasts + (owed > burst and math.ceil(1.5 * period) or 0)
    local record = struct.pack('<ddddd', owed, math.max(usage + spent, 0), rate, now, kept_burst)
    local rest = aside > 0 and struct.pack('<dd', aside, aside_rate) or ''
    redis.call('SET', KEYS[index], record .. rest, 'EX', lasts)
    -- Other replicas hear of a slow bucket as the last token of each quarter goes, or comes back.
    local refill = left or burst / rate
    local quarters = math.floor(4 * (owed + 1) / burst) - math.floor(4 * (before + 1) / burst)
    if refill > quick and (quarters > 0 or quarters < 0 and spent < 0) then
      micros = micros + 1
      redis.call('ZADD', KEYS[2], micros, id)
      listed_for = math.max(listed_for, lasts + math.ceil(math.min(refill, 1e9)))
    end
  end
  reply[index - 3] = struct.pack('<dddd', owed, usage, rate, aside)
end

if listed_for > 0 then
  redis.call('ZREMRANGEBYRANK', KEYS[2], 0, -100001)
  redis.call('EXPIRE', KEYS[2], math.max(listed_for, redis.call('TTL', KEYS[2])))
end
local debtors = redis.call('ZRANGEBYSCORE', KEYS[2], cursor + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, page)
for index = 1, #debtors, 2 do
  reply[#reply + 1], cursor = debtors[index], debtors[index + 1]
end
reply[1] = struct.pack('<dd', cursor, lost and 1 or 0)
return table.concat(reply)

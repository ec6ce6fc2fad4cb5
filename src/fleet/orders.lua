-- Trades an operator's orders with one replica. The layouts are those of courier.rs.
-- KEYS: the orders' version, the orders, then the bucket of each order that is sent.
local heard, size, at = struct.unpack('<dd', ARGV[1])
local version = tonumber(redis.call('GET', KEYS[1])) or 0
if version == heard and #KEYS == 2 then
  return ''
end
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

---@type table<string, string>
local orders = {}
for _, entry in ipairs(redis.call('HVALS', KEYS[2])) do
  orders[entry:sub(9, 24)] = entry
end
for index = 3, #KEYS do
  local subject, id, made, ends, kept, rest
  subject, id, made, ends, kept, rest, at = struct.unpack('<c16c8dddc' .. size - 48, ARGV[1], at)
  local old = orders[subject]
  if not old or old:sub(25, 32) ~= id and struct.unpack('<d', old, 33) < now + made then
    version = math.max(version + 1, math.floor(now * 1e3))
    orders[subject] = struct.pack('<dc16c8ddd', version, subject, id, now + made, now + ends, now + kept) .. rest
    redis.call('HSET', KEYS[2], subject, orders[subject])
    redis.call('SET', KEYS[1], version, 'EX', 32 * 86400)
    redis.call('EXPIRE', KEYS[2], 32 * 86400)
    if struct.unpack('<I4', subject, 13) == 3 then
      redis.call('EXPIRE', KEYS[index], 0)
    end
  end
end

---@type string[]
local reply = { struct.pack('<dd', version, now) }
for subject, entry in pairs(orders) do
  if struct.unpack('<d', entry, 49) > now then
    reply[#reply + 1] = entry:sub(9)
  else
    redis.call('HDEL', KEYS[2], subject)
  end
end
return table.concat(reply)

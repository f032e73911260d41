-- Replaces a record if it is still the one that the caller read, or else returns it.
--
-- KEYS[1]  the record's hash
-- ARGV[1]  the tag of the record that was read
-- ARGV[2]  a tag for the new record, the same on each of the caller's tries
-- ARGV[3]  the new record, or empty to only read, which gives up a turn
-- ARGV[4]  1 if the caller has lost often enough to be given the next turn
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stored = redis.call('HMGET', KEYS[1], 'tag', 'record', 'turn', 'turn_since')
local tag = stored[1] or ''
local is_others_turn = stored[3] and stored[3] ~= ARGV[2] and math.abs(now - stored[4]) < 250

if is_others_turn then
  return { tag, stored[2], now, 1 }
elseif ARGV[3] == '' then
  redis.call('HDEL', KEYS[1], 'turn', 'turn_since')
elseif tag == ARGV[1] then
  redis.call('HSET', KEYS[1], 'tag', ARGV[2], 'record', ARGV[3])
  redis.call('HDEL', KEYS[1], 'turn', 'turn_since')
  return false
elseif ARGV[4] == '1' then
  redis.call('HSET', KEYS[1], 'turn', ARGV[2], 'turn_since', now)
end
return { tag, stored[2], now, 0 }

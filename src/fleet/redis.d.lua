---@meta
-- What Redis gives a script, for the type checker.

---@type string[]
KEYS = {}
---@type string[]
ARGV = {}

redis = {}

---@param command string
---@param ... string|number
---@return any
function redis.call(command, ...) end

---@param command string
---@param ... string|number
---@return any
function redis.pcall(command, ...) end

struct = {}

---@param layout string
---@param ... string|number
---@return string
function struct.pack(layout, ...) end

---@param layout string
---@param bytes string
---@param at? integer
---@return any ...
function struct.unpack(layout, bytes, at) end

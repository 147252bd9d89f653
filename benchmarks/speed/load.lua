-- For wrk. Arguments: a file with a request body on each line, a number for "@N@" to count from, and a text that
-- every good reply has.
local bodies, count, mark = {}, 0, ""
local threads = {}
wrong = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  for line in io.lines(args[1]) do table.insert(bodies, line) end
  count, mark = tonumber(args[2]), args[3]
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.headers["Accept"] = "application/json, text/event-stream"
end

function request()
  count = count + 1
  return wrk.format(nil, nil, nil, (bodies[count % #bodies + 1]:gsub("@N@", count)))
end

function response(status, headers, body)
  local good = status == 200 and body:find(mark, 1, true) and not body:find("mcp-sidecar/degraded", -2000, true)
  if not good then wrong = wrong + 1 end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = threads[1]:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout
  print(string.format("%f %f %f %f %d %d", summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
    latency:percentile(99) / 1e3, latency.max / 1e3, summary.bytes / math.max(summary.requests, 1), failed))
end

# frozen_string_literal: true

# A tour of Cairn's API with the grpc gem. See ../README.md for how to run it.

require 'securerandom'
require 'cairn/v1/checkpoints_services_pb'
require 'cairn/v1/runs_services_pb'

V1 = Cairn::V1
SERVER = ENV.fetch('CAIRN_SERVER').delete_prefix('http://')
AUTH = { 'authorization' => "Bearer #{ENV.fetch('CAIRN_TOKEN')}" }.freeze
SCRIPT = 'echo reading; tr a-z A-Z < .cairn/attachments/*/notes.txt > loud.txt; echo written'

def show(event)
  print event.text.delta if event.kind == :text
end

# Prints the events after the cursor, over as many connections as it takes, and returns the finished run.
def watch(runs, name, cursor)
  60.times do
    runs.watch_run(V1::WatchRunRequest.new(name: name, after_sequence: cursor), metadata: AUTH).each do |reply|
      show(reply.event)
      cursor = reply.event.sequence
      return reply.event.end if reply.event.kind == :end
    end
  rescue GRPC::Unavailable
    sleep 1
  end
  abort "lost the server; #{name} goes on without us"
end

runs = V1::RunService::Stub.new(SERVER, :this_channel_is_insecure)
checkpoints = V1::CheckpointService::Stub.new(SERVER, :this_channel_is_insecure)

# With an id of our own, sending this twice would still make one run.
submission = V1::Submission.new(
  run_id: SecureRandom.hex,
  agent: 'shell',
  prompt: SCRIPT,
  attachments: [V1::Attachment.new(filename: 'notes.txt', content: "hello from a client\n")]
)
call = runs.stream_run(V1::StreamRunRequest.new(submission: submission), metadata: AUTH, return_op: true)
accepted, first = call.execute.first(2)
show(first.event)

# Hanging up does not stop the run. The last sequence number is all that it takes to go on.
call.cancel
puts "reconnecting after event #{first.event.sequence}"
run = watch(runs, accepted.run.name, first.event.sequence)
abort "#{run.state}: #{run.error&.message}" unless run.state == :RUN_STATE_COMPLETED

wanted = V1::ReadFileRequest.new(checkpoint: run.checkpoint.name, path: 'loud.txt')
content = checkpoints.read_file(wanted, metadata: AUTH).map(&:data).join
puts "loud.txt in turn #{run.checkpoint.turn}: #{content}"

slow = V1::Submission.new(session: run.session, prompt: 'rm loud.txt; sleep 600')
run = runs.create_run(V1::CreateRunRequest.new(submission: slow), metadata: AUTH).run
run = runs.cancel_run(V1::CancelRunRequest.new(name: run.name), metadata: AUTH).run
puts "second run: #{run.state}"

begin
  runs.get_run(V1::GetRunRequest.new(name: 'runs/no-such-run'), metadata: AUTH)
rescue GRPC::NotFound => e
  puts "a run that does not exist: #{e.metadata['cairn-reason']}"
end

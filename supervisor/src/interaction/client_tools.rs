//! The MCP server through which both CLIs call a run's `client_tools`. Each call becomes a request.
//!
//! A CLI starts a relay as a stdio server, and the relay connects it to this one. The server is in the sandbox, and not
//! in the gateway, so that a call which is waiting survives a takeover.

use std::io;
use std::sync::{Arc, Mutex};

use cairn_shared::limits::REQUEST_TEXT_BYTES;
use cairn_shared::request::{Answer, ClientCall, ClientTool, Subject};
use cairn_shared::sync::lock;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::Value;

use super::Requests;
use crate::relay;

/// The argument that makes the supervisor's binary the relay.
pub const RELAY_MODE: &str = "client-tools";
pub const SOCKET: &str = "cairn-client-tools";

/// A harness outlives its turn, so each turn tells the server where its calls go.
#[derive(Clone)]
pub(crate) struct ClientTools(Arc<Mutex<Option<Offer>>>);

#[derive(Clone)]
struct Offer {
    tools: Arc<[ClientTool]>,
    requests: Requests,
}

impl ClientTools {
    pub fn listen() -> io::Result<Self> {
        let (listener, server) = (relay::listen(SOCKET)?, Self(Arc::default()));
        let handler = server.clone();
        tokio::spawn(async move {
            loop {
                let Ok((connection, _)) = listener.accept().await else {
                    tokio::time::sleep(relay::RETRY_DELAY).await;
                    continue;
                };
                let serving = handler.clone().serve(connection);
                tokio::spawn(async move { serving.await.ok()?.waiting().await.ok() });
            }
        });
        Ok(server)
    }

    pub fn offer(&self, tools: &[ClientTool], requests: &Requests) {
        *lock(&self.0) = Some(Offer { tools: tools.into(), requests: requests.clone() });
    }
}

impl ServerHandler for ClientTools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("cairn", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _page: Option<PaginatedRequestParams>,
        _context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let offer = lock(&self.0).clone();
        Ok(ListToolsResult::with_all_items(offer.iter().flat_map(|offer| offer.tools.iter()).map(describe).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let offer = lock(&self.0).clone().filter(|offer| offer.tools.iter().any(|tool| tool.name == call.name));
        let offer = offer.ok_or_else(|| ErrorData::invalid_params("this turn has no such tool", None))?;
        let input = Value::from(call.arguments.unwrap_or_default()).to_string();
        if input.len() > REQUEST_TEXT_BYTES {
            return Ok(CallToolResult::error(vec![ContentBlock::text("The input is over 128 KiB. Send less.")]).into());
        }
        let asking = offer.requests.ask(Subject::ClientCall(ClientCall { tool: call.name.into_owned(), input }));
        let result = match context.ct.run_until_cancelled(asking).await {
            Some(Answer::Reply(text)) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Some(Answer::Deny(message)) if !message.is_empty() => {
                CallToolResult::error(vec![ContentBlock::text(message)])
            }
            _ => CallToolResult::error(vec![ContentBlock::text("The client did not run the tool.")]),
        };
        Ok(result.into())
    }
}

fn describe(tool: &ClientTool) -> Tool {
    let any_object = || JsonObject::from_iter([("type".to_owned(), "object".into())]);
    let schema = serde_json::from_str(&tool.input_schema).unwrap_or_else(|_| any_object());
    // Both CLIs make several calls at once only to read-only tools. These do change nothing in the sandbox.
    Tool::new(tool.name.clone(), tool.description.clone(), schema)
        .with_annotations(ToolAnnotations::new().read_only(true))
}

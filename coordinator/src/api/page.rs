//! The web page, and the calls that it makes as JSON. Its token is in its path and not in a cookie, which a
//! browser would also send to every port that a sandbox has published on the same host.

use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, Response, body::Bytes};
use tonic::{Code, body::Body};
use turnpoint_proto::v1::{
    effects_server::Effects, oversight_server::Oversight, turnpoint_server::Turnpoint,
};

use super::{forward::Parcel, service::Service};
use crate::{Error, Result};

pub const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const MAX_REQUEST_BYTES: usize = 1 << 20;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
const FILES: [(&str, &str, &str); 7] = [
    ("", "text/html; charset=utf-8", include_str!("../../../web/index.html")),
    ("page.css", "text/css; charset=utf-8", include_str!("../../../web/page.css")),
    ("api.js", SCRIPT, include_str!("../../../web/api.js")),
    ("dom.js", SCRIPT, include_str!("../../../web/dom.js")),
    ("page.js", SCRIPT, include_str!("../../../web/page.js")),
    ("panels.js", SCRIPT, include_str!("../../../web/panels.js")),
    ("timeline.js", SCRIPT, include_str!("../../../web/timeline.js")),
];

pub async fn answer(
    service: Service,
    path: &str,
    request: Request<Body>,
) -> Result<Response<Body>> {
    let Some(method) = path.strip_prefix("api/").filter(|_| request.method() == Method::POST)
    else {
        service.1.may_call("ListSandboxes")?;
        let &(_, kind, content) = FILES.iter().find(|it| it.0 == path).ok_or_else(missing)?;
        return Ok(response(200, kind, content));
    };
    service.1.may_call(method)?;
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
    let body = body
        .map_err(|_| Error::Invalid("the request is over 1 MiB, or was cut short".into()))?
        .to_bytes();
    service
        .route_json(method, Parcel::whole(head, body.clone()), |_| call(&service, method, &body))
        .await
}

fn missing() -> Error {
    Error::NotFound("the page has nothing there".into())
}

async fn call(service: &Service, method: &str, body: &[u8]) -> Result<Response<Body>> {
    let malformed = |cause| Error::Invalid(format!("the request cannot be read: {cause}"));
    macro_rules! ask {
        ($handler:ident) => {
            service
                .$handler(tonic::Request::new(serde_json::from_slice(body).map_err(malformed)?))
                .await
                .map(|it| to_json(it.get_ref()))
        };
    }
    let answered = match method {
        "ListSandboxes" => ask!(list_sandboxes),
        "ListTurns" => ask!(list_turns),
        "ReadJournal" => ask!(read_journal),
        "Diff" => ask!(diff),
        "ListEffects" => ask!(list_effects),
        "ListEscalations" => ask!(list_escalations),
        "Resolve" => ask!(resolve),
        "Restore" => ask!(restore),
        "Fork" => ask!(fork),
        _ => return Err(missing()),
    };
    Ok(match answered {
        Ok(json) => response(200, "application/json", json),
        Err(status) if status.code() == Code::NotFound => {
            response(404, TEXT, status.message().to_owned())
        }
        Err(status) => response(409, TEXT, status.message().to_owned()),
    })
}

pub fn response(status: u16, kind: &'static str, content: impl Into<Bytes>) -> Response<Body> {
    let response = Response::builder()
        .status(status)
        .header("content-type", kind)
        .header("content-security-policy", POLICY)
        .header("referrer-policy", "no-referrer")
        .header("x-content-type-options", "nosniff")
        .header("cache-control", "no-store");
    response.body(Body::new(Full::new(content.into()))).expect("its parts are constants")
}

fn to_json(message: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("every map in the API has string keys")
}

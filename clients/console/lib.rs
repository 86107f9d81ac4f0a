//! The web console's files, for the server to serve. `make console` builds `dist/` from `src/`, and the result is
//! committed, so that building Cairn needs no JavaScript tools.

pub struct File {
    pub path: &'static str,
    pub media_type: &'static str,
    pub content: &'static [u8],
}

/// The one page, which shows every view.
pub static PAGE: File =
    File { path: "/", media_type: "text/html; charset=utf-8", content: include_bytes!("index.html") };

pub static FILES: [File; 4] = [
    File {
        path: "/console.js",
        media_type: "text/javascript; charset=utf-8",
        content: include_bytes!("dist/console.js"),
    },
    File { path: "/console.css", media_type: "text/css; charset=utf-8", content: include_bytes!("dist/console.css") },
    File { path: "/icon.svg", media_type: "image/svg+xml", content: include_bytes!("icon.svg") },
    File { path: "/NOTICE", media_type: "text/plain; charset=utf-8", content: include_bytes!("NOTICE") },
];

//! Headless Chromium, through chromedriver.

use base64::Engine;
use felis_lab::{Host, Process, http, wait_eq, wait_until, which};
use serde_json::{Value, json};

pub struct Browser {
    host: Host,
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn open(host: &Host) -> Self {
        let driver = host.start(
            "chromedriver",
            "env TMPDIR=/run HOME=/run chromedriver --port=9515",
        );
        host.wait_for_port("127.0.0.1:9515");

        let mut browser = Self {
            host: host.clone(),
            session: String::new(),
            _driver: driver,
        };
        // A lab is always root, and Chromium has no sandbox for root.
        let flags = "--headless --no-sandbox --disable-gpu --disable-background-networking \
                     --disable-component-update --hide-scrollbars";
        let options = json!({ "binary": which("chromium").unwrap(), "args": flags.split(' ').collect::<Vec<_>>() });
        let session = browser.call(
            "",
            &json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } }),
        );
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.look_like(1200, 1100, "light");
        browser.call("/url", &json!({ "url": "http://127.0.0.1:59179/" }));
        browser
    }

    pub fn call(&self, path: &str, body: &Value) -> Value {
        let reply = http::request(
            &self.host,
            "127.0.0.1:9515",
            &format!("POST /session{}{path}", self.session),
            &[],
            &body.to_string(),
        )
        .unwrap();
        assert_eq!(reply.status, 200, "{}", reply.body);
        reply.json()["value"].take()
    }

    pub fn devtools(&self, command: &str, parameters: &Value) -> Value {
        self.call(
            "/goog/cdp/execute",
            &json!({ "cmd": command, "params": parameters }),
        )
    }

    pub fn look_like(&self, width: u32, height: u32, scheme: &str) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            &json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500 }),
        );
        self.devtools(
            "Emulation.setEmulatedMedia",
            &json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
    }

    pub fn eval(&self, expression: &str) -> Value {
        self.call(
            "/execute/sync",
            &json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    pub fn act(&self, selector: &str, action: &str, body: &Value) {
        let found = self.call(
            "/element",
            &json!({ "using": "css selector", "value": selector }),
        );
        self.call(
            &format!(
                "/element/{}/{action}",
                found
                    .as_object()
                    .unwrap()
                    .values()
                    .next()
                    .unwrap()
                    .as_str()
                    .unwrap()
            ),
            body,
        );
    }

    pub fn text(&self, id: &str) -> String {
        self.eval(&format!("document.getElementById('{id}').innerText"))
            .as_str()
            .unwrap()
            .into()
    }

    pub fn first_row(&self) -> Value {
        self.eval("document.querySelector('#vips b')?.innerText")
    }

    pub fn search(&self, text: &str) {
        self.eval("document.getElementById('filter').value = ''");
        self.act("#filter", "value", &json!({ "text": text }));
    }

    #[track_caller]
    pub fn wait_for_text(&self, id: &str, words: &str) {
        wait_eq(
            || Some(self.text(id)).filter(|text| !text.contains(words)),
            None::<String>,
        );
    }

    pub fn click(&self, selector: &str) {
        self.act(selector, "click", &json!({}));
    }

    /// How far below the top of the window an element starts.
    pub fn top(&self, selector: &str) -> f64 {
        let top = format!("document.querySelector('{selector}').getBoundingClientRect().top");
        self.eval(&top).as_f64().unwrap()
    }

    /// Waits until the page has asked for the status this many more times.
    pub fn wait_for_refreshes(&self, count: u64) {
        self.eval("performance.clearResourceTimings()");
        let asked =
            "performance.getEntriesByType('resource').filter(e => e.name.includes('/status'))";
        wait_until("the page to refresh", || {
            self.eval(&format!("{asked}.length")).as_u64() >= Some(count)
        });
    }

    pub fn rows(&self) -> Value {
        self.eval("document.querySelectorAll('#vips details').length")
    }

    pub fn screenshot(&self, name: &str) {
        let Some(directory) = std::env::var_os("FELIS_SCREENSHOTS") else {
            return;
        };
        let picture = self.devtools("Page.captureScreenshot", &json!({}))["data"].take();
        let picture = base64::prelude::BASE64_STANDARD
            .decode(picture.as_str().unwrap())
            .unwrap();
        std::fs::write(
            std::path::Path::new(&directory).join(format!("{name}.png")),
            picture,
        )
        .unwrap();
    }
}

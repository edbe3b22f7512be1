//! The registry's subjects and versions.

use futures::future::join_all;
use hyper::StatusCode;
use ringlane_registry::api::{self, subject_path};
use serde_json::{Value, json};

use super::{Answer, Console, page_of, search};
use crate::http::{Request, Response};
use crate::registry::Asker;

impl Console<'_> {
    async fn of_registry(&self, target: String) -> Answer {
        let asker = Asker {
            principal: self.visitor.principal.clone(),
            actor: self.visitor.actor.clone(),
        };
        match self
            .registry
            .call(api::Request::new("GET", target, None), asker)
            .await
        {
            Ok(body) => Ok(serde_json::from_str(&body).expect("the registry answers with JSON")),
            Err(refusal) => Err(Response::error(
                StatusCode::from_u16(refusal.status()).expect("a code starts with a status"),
                refusal.message,
            )),
        }
    }

    async fn level_of(&self, subject: &str) -> Answer {
        Ok(self
            .of_registry(subject_path("config", subject) + "?defaultToGlobal=true")
            .await?["compatibilityLevel"]
            .take())
    }

    pub(super) async fn schemas(&self, request: &Request) -> Answer {
        let (all, is_wanted) = (self.of_registry("/subjects".into()).await?, search(request));
        let (subjects, place) = page_of(
            request,
            all.as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str)
                .filter(|it| is_wanted(it))
                .collect(),
        );
        let row = async |subject: &str| {
            let (latest, level) = futures::join!(
                self.of_registry(subject_path("subjects", subject) + "/versions/latest"),
                self.level_of(subject)
            );
            let latest = latest.unwrap_or_default();
            json!({"name": subject, "type": latest["schemaType"], "version": latest["version"], "id": latest["id"], "level": level.ok()})
        };
        Ok(json!({"place": place, "rows": join_all(subjects.into_iter().map(row)).await}))
    }

    /// By its `name` and `version`, or by the `id` of a schema that it has.
    pub(super) async fn subject(&self, request: &Request) -> Answer {
        let (name, version) = match request.parameter("id").parse::<i32>() {
            Ok(id) => {
                let first = self
                    .of_registry(format!("/schemas/ids/{id}/versions?deleted=true&limit=1"))
                    .await?[0]
                    .clone();
                let missing = || {
                    Response::error(
                        StatusCode::NOT_FOUND,
                        "The schema is in no subject that you may describe.",
                    )
                };
                (
                    first["subject"].as_str().ok_or_else(missing)?.to_owned(),
                    first["version"].to_string(),
                )
            }
            Err(_) => (
                request.parameter("name"),
                request
                    .parameter("version")
                    .parse::<i32>()
                    .map_or("latest".into(), |it| it.to_string()),
            ),
        };
        let path = subject_path("subjects", if name.is_empty() { "*" } else { &name });
        let shown = self
            .of_registry(format!(
                "{path}/versions/{version}?deleted={}",
                version != "latest"
            ))
            .await?;
        let (versions, level) = futures::join!(
            self.of_registry(format!("{path}/versions")),
            self.level_of(&name)
        );
        Ok(json!({"versions": versions.unwrap_or(json!([])), "level": level.ok(), "shown": shown}))
    }
}
